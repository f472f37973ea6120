"""The `objective` section: the training loss, and the settings of DPO, distillation and GRPO."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from isotron.config.fields import (
    AsNumber,
    Auto,
    Count,
    NonNegative,
    Positive,
    Ratio,
    Section,
    Text,
    Whole,
    as_list,
    either,
    part_name,
)
from isotron.config.sources import Records

LOSSES = {
    "dpo": ("sigmoid", "sigmoid_norm", "apo_zero", "ipo", "simpo", "orpo"),
    "grpo": ("dapo", "dr_grpo", "grpo"),
}
"""The first of each objective's losses is its default."""
KEYS_OF = {
    "dpo": ("loss", "beta", "margin", "cross_entropy"),
    "distill": ("teacher", "beta", "temperature", "cross_entropy", "on_policy", "max_new_tokens"),
    "grpo": (
        *("loss", "beta", "temperature", "rewards", "group_size", "max_new_tokens"),
        *("scale_rewards", "mask_truncated"),
    ),
}
OF_A_LOSS = ("objective.beta", "objective.margin")
"""The defaults of these keys depend on `objective.loss`."""
_DPO_BETAS = {"sigmoid_norm": 5.0, "simpo": 2.5}
_REWARD_OPTIONS = {
    "column": ("exact", "numeric"),
    "pattern": ("regex", "exact", "numeric"),
    "tokens": ("length",),
}


class Reward(Section):
    """One of the rewards whose weighted sum scores a completion."""

    name: Annotated[str, part_name("reward")]
    """The function that scores."""
    weight: Annotated[float, Field(allow_inf_nan=False), AsNumber] = 1.0
    """Multiplies the function's score."""
    column: Text | None = None
    """For exact and numeric, the column of right answers. By default `answer`, `solution` or the like."""
    pattern: Text | None = None
    """For regex, what must occur. For exact and numeric, its last match or group is the given answer."""
    tokens: Whole | None = None
    """For length, the number of tokens to aim at. By default 0, so that shorter is better."""

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for key, names in _REWARD_OPTIONS.items():
            if getattr(self, key) is not None and self.name not in names:
                raise ValueError(
                    f"objective.rewards: {key} is only for {', '.join(names)}, and not {self.name}."
                )
        if self.name == "regex" and not self.pattern:
            raise ValueError(
                'objective.rewards: regex needs a pattern, as in "objective.rewards={name: regex, '
                "pattern: '^Yes'}\"."
            )
        try:
            re.compile(self.pattern or "")
        except (re.error, OverflowError) as error:
            raise ValueError(
                f"objective.rewards: {self.pattern} is no regular expression: {error}."
            ) from None
        return self


def _read_rewards(value: Any) -> Any:
    return [{"name": item} if isinstance(item, str) else item for item in as_list(value)]


def _write_rewards(rewards: tuple[Reward, ...]) -> Any:
    items = [reward.model_dump(mode="json", exclude_defaults=True) for reward in rewards]
    return [item["name"] if len(item) == 1 else item for item in items]


Rewards = Annotated[
    tuple[Reward, ...],
    BeforeValidator(_read_rewards, json_schema_input_type=str | Reward | list[str | Reward]),
    PlainSerializer(_write_rewards),
]


class ObjectiveConfig(Section):
    name: Annotated[str, part_name("objective")] = "lm"
    """The training loss. lm is next-token prediction. `teacher` implies distill, and `rewards` grpo."""
    loss: Literal[
        "auto", "sigmoid", "sigmoid_norm", "apo_zero", "ipo", "simpo", "orpo", "dapo", "dr_grpo", "grpo"
    ] = "auto"
    """DPO's loss, or GRPO's from dapo on. auto is sigmoid, apo_zero for labelled answers, or dapo."""
    beta: NonNegative | Auto = "auto"
    """DPO's scale, the mix from forward KL (0) to reverse KL (1), or GRPO's KL penalty."""
    margin: NonNegative | Auto = "auto"
    """The margin that SimPO asks for, gamma. auto is 0.55 times `beta`."""
    cross_entropy: NonNegative | Auto = "auto"
    """The weight of a supervised term: added on DPO's chosen answers, or a share of distillation's loss."""
    teacher: Text | None = None
    """The model to distil: a hub id, a Hugging Face folder, a run or a checkpoint."""
    temperature: Positive = 1.0
    """Divides the logits, in distillation's divergence, in sampling and in GRPO's log-probabilities."""
    on_policy: Ratio = 0.0
    """The share of prompts on which the student is distilled by its own sample, and not the data's answer."""
    rewards: Rewards = ()
    """GRPO's rewards, each a name or the keys below. Their weighted sum scores a completion."""
    group_size: Annotated[Count, Field(ge=2, le=4096)] = 8
    """GRPO's completions for each prompt."""
    max_new_tokens: Annotated[Count, Field(le=2**20)] | Auto = "auto"
    """The most tokens in a sampled completion. auto is 256, or half of a shorter sequence."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """GRPO divides advantages by the standard deviation of these rewards."""
    mask_truncated: bool = False
    """GRPO takes no loss on a completion that `max_new_tokens` has cut off."""

    @model_validator(mode="before")
    @classmethod
    def _imply_name(cls, values: Any) -> Any:
        if (
            isinstance(values, dict)
            and "name" not in values
            and (values.get("teacher") or values.get("rewards"))
        ):
            return values | {"name": "distill" if values.get("teacher") else "grpo"}
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        name, beta = self.name, either(self.beta, 0.5)
        if name in KEYS_OF and self.loss not in ("auto", *LOSSES.get(name, ())):
            own = (
                f"Its losses are {', '.join(LOSSES[name])}"
                if name in LOSSES
                else "objective.beta sets its mix"
            )
            raise ValueError(f"objective.loss: {name} has no loss {self.loss}. {own}.")
        if name == "dpo" and not beta:
            raise ValueError("objective.beta: DPO learns nothing at 0. The usual value is 0.1.")
        if name == "distill" and beta > 1:
            raise ValueError("objective.beta: distillation goes from forward KL at 0 to reverse KL at 1.")
        if name == "distill" and either(self.cross_entropy, 0) > 1:
            raise ValueError("objective.cross_entropy: in distillation it is a share, and so at most 1.")
        return self

    @property
    def samples(self) -> bool:
        """Return whether a step samples completions from the model."""
        return self.name == "grpo" or (self.name == "distill" and self.on_policy > 0)

    @property
    def records(self) -> Records | None:
        """Return the kind of record that is read and that a batch counts, or None for text and chats."""
        if not self.samples:
            return "pairs" if self.name == "dpo" else None
        return "answered prompts" if self.name == "distill" and self.on_policy < 1 else "prompts"

    @property
    def has_reference(self) -> bool:
        """Return whether the loss compares the model with its starting weights."""
        if self.name == "dpo":
            return self.loss not in ("simpo", "orpo")
        return self.name == "grpo" and bool(either(self.beta, 0))

    def defaults(self) -> dict[str, Any]:
        """Return what `auto` gives for each key but `max_new_tokens`, which follows the sequence length."""
        loss = either(self.loss, LOSSES.get(self.name, ("sigmoid",))[0])
        betas = {"dpo": _DPO_BETAS.get(loss, 0.1), "distill": float(self.on_policy > 0.5)}
        beta = either(self.beta, betas.get(self.name, 0.0))
        margin = round(0.55 * beta, 9) if loss == "simpo" else 0.0
        return {"loss": loss, "beta": beta, "margin": margin, "cross_entropy": 0.0}

    def missing(self) -> str | None:
        """Return an error message if the objective lacks the one key that it needs, or else None."""
        if self.name == "distill" and not self.teacher:
            return "objective.teacher is not set. Name the model to distil: a hub id, a folder or a run."
        if self.name == "grpo" and not self.rewards:
            return (
                "objective.rewards is not set. Name exact, numeric, regex, json, length or a plugin's "
                "reward, as in objective.rewards=numeric"
            )
        return None
