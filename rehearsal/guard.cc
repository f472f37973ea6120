// Lets a CPU build of torch hold tensors on "cuda", by registering the two objects that the CUDA library
// would: a device guard and the CUDA hooks. Streams and events exist and do nothing.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kCuda = c10::DeviceType::CUDA;
constexpr DeviceIndex kDevices = 8;

thread_local DeviceIndex current = 0;
thread_local std::array<c10::StreamId, kDevices> streams{};
std::atomic<c10::StreamId> last_stream{0};

Device indexed(Device device) { return device.has_index() ? device : Device(kCuda, current); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCuda; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kCuda, current); }
  void uncheckedSetDevice(Device device) const noexcept override { current = indexed(device).index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, indexed(device), streams.at(indexed(device).index()));
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, indexed(device)); }
  Stream getNewStream(Device device, int) const override {
    return Stream(Stream::UNSAFE, indexed(device), ++last_stream);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    const Stream previous = getStream(stream.device());
    streams.at(stream.device_index()) = stream.id();
    return previous;
  }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}

  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }
};

// torch requires that a guard outlive every static destructor.
const c10::impl::DeviceGuardImplRegistrar registrar(kCuda, new Guard);

}  // namespace

namespace at {

// The registry looks the hooks up by this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
