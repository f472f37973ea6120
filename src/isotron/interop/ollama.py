"""Writes the Modelfile that Ollama needs beside a GGUF file, since Ollama does not run Jinja templates.

The chat template is rendered with placeholders, which shows what it writes between any two parts of a chat.
That table of joints becomes a Go template.
"""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from isotron.data import Tokenizer
from isotron.data.chat.template import Chat
from isotron.errors import InputError, notice

Joints = dict[tuple[str, str], str]
"""The text between two kinds of part, such as a user's turn and an answer, or `start` and a system prompt."""
# Each of these is a chat to render, as the kinds of its messages. `_message` builds them.
_PLAIN = ("user", "system user", "user assistant user")
_LONGER = ("user assistant user assistant user", "system user assistant user assistant user")
_UNUSUAL = ("assistant user", "system assistant user", "user system user assistant system user")
_WITH_TOOLS = ("user call tool", "system user calls tool tool assistant user explained tool call tool")
_PART = re.compile(r"7351([a-z]+)9264")  # Digits pass unchanged through every filter that templates use.
_ARGUMENTS = {"key": "7351"}
_NO_PARAMETERS = {"type": "object", "properties": {}}
_MODE = '{{ if .Tools }}{{ $mode = "+" }}{{ end }}'
# Go writes JSON without spaces, and the model has seen it with one after each comma and colon.
_SPACED = (
    '{{ define "spaced" }}{{ $quoted := false }}{{ $escaped := false }}'
    "{{ range $i := len $ }}{{ $c := slice (slice $ $i) 0 1 }}{{ $c }}"
    '{{ if $escaped }}{{ $escaped = false }}{{ else if eq $c "\\\\" }}{{ $escaped = true }}'
    '{{ else if eq $c `"` }}{{ $quoted = not $quoted }}'
    '{{ else if and (not $quoted) (eq $c "," ":") }} {{ end }}{{ end }}{{ end }}'
)
_OWN_SPLITTING = ("qwen3", "qwen3moe")
"""For these architectures, Ollama splits text as Qwen2 does, whatever the file says."""


def modelfile(name: str, tokenizer: Tokenizer, stop_ids: Sequence[int], adds_start: bool) -> str:
    """Return the Modelfile for the GGUF file `name`. With `adds_start`, Ollama adds the start token."""
    start = tokenizer.decode(tokenizer.start_ids) if adds_start else ""
    template = "{{ .Prompt }}"
    try:
        template = _template(Chat(tokenizer), start) if tokenizer.chat_template else template
    except InputError as error:
        reason = str(error).removeprefix("tokenizer.chat_template: ").partition(". ")[0].rstrip(".")
        notice(f"The chat template cannot be translated, so Ollama will get bare prompts: {reason}.")
    stops = [tokenizer.decode([token]) for token in stop_ids if token < tokenizer.size]
    lines = [
        f"FROM ./{name}",
        f'TEMPLATE """{template}"""',
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop.strip()),
        "PARAMETER repeat_penalty 1",  # Ollama's default of 1.1 changes even greedy answers.
    ]
    return "\n".join(lines) + "\n"


def note_other_splitting(architecture: str, tokenizer: Tokenizer, splitting: str | None) -> None:
    """Say so if Ollama would give a prompt other ids than llama.cpp and the trainer do."""
    if splitting == "qwen35":
        which = "words with combining marks, such as Hindi's,"
    elif architecture not in _OWN_SPLITTING or splitting == "qwen2":
        return
    elif not splitting:
        which = "all text"
    elif tokenizer.spelling.merges:
        which = "some numbers, punctuation and runs of spaces"
    else:
        return
    notice(
        f"Ollama 0.24 does not split text as this model's tokenizer does, so {which} in a prompt will have "
        "other ids there, and answers may differ. llama.cpp gives the trainer's ids."
    )


def _template(chat: Chat, start: str) -> str:
    plain, regular = _joints(chat, _PLAIN + _LONGER, start)
    if ("user", "end") not in plain:
        raise InputError("it does not show a user's turn")
    if not regular:
        notice(
            "The chat template writes a turn differently by its place in the chat, and the Modelfile cannot. "
            "In Ollama, a chat with a system prompt or several turns may get another prompt than in training."
        )
    tools, regular = _joints(chat, _PLAIN + _LONGER + _WITH_TOOLS, start, with_tools=True)
    has_tools = regular and {("definition", "user"), ("user", "name"), ("name", "arguments")} <= tools.keys()
    plain = _joints(chat, _UNUSUAL, start)[0] | plain
    table, turn = _lookup(plain), _part(".Role") + "{{ .Content }}"
    if has_tools:
        tools = _joints(chat, (*_UNUSUAL, "user call tool user"), start, with_tools=True)[0] | tools
        # A chat may hold calls though it offers no tools any more.
        table = _lookup(_joints(chat, _WITH_TOOLS, start)[0] | plain)
        table += _lookup({(f"+{a}", b): text for (a, b), text in tools.items()})
        turn = _turn_with_tools(tools)
    return (
        f'{{{{ define "joint" }}}}{table}\n{{{{- end }}}}{_SPACED * has_tools}\n'
        f'{{{{- $last := "start" }}}}{{{{ $mode := "" }}}}{_MODE * has_tools}\n'
        f"{{{{- range .Messages }}}}{turn}{{{{ end }}}}\n"
        '{{- template "joint" (print $mode $last " end") }}'
    )


def _turn_with_tools(joints: Joints) -> str:
    """Return the Go template of one message, where the tools' definitions precede the first user's turn."""
    # Ollama takes the first text under `if .ToolCalls` as the tag by which it recognises the model's calls.
    tag = joints["user", "name"].removeprefix(joints["user", "end"]).partition("{")[0]
    definition = _part('"definition"') + '{{ template "spaced" (json .) }}'
    call = _part('"name"') + "{{ .Function.Name }}"
    call += _part('"arguments"') + '{{ template "spaced" (json .Function.Arguments) }}'
    return (
        '\n{{- if and (ne .Role "system") (eq $last "start" "system") }}'
        f"{{{{ range $.Tools }}}}{definition}{{{{ end }}}}{{{{ end }}}}\n"
        f"{{{{- if .ToolCalls }}}}{{{{ if false }}}}{tag}{{{{ end }}}}\n"
        f"{{{{- if .Content }}}}{_part('.Role')}{{{{ .Content }}}}{{{{ end }}}}\n"
        f"{{{{- range .ToolCalls }}}}{call}{{{{ end }}}}\n"
        f"{{{{- else }}}}{_part('.Role')}{{{{ .Content }}}}{{{{ end }}}}"
    )


def _part(kind: str) -> str:
    """Return the Go template that writes the joint before a part. `kind` is a Go expression."""
    return f'{{{{ template "joint" (print $mode $last " " {kind}) }}}}{{{{ $last = {kind} }}}}'


def _lookup(joints: Joints) -> str:
    return "".join(
        f'\n{{{{- if eq . "{before} {after}" }}}}{{{{ {_quoted(text)} }}}}{{{{ end }}}}'
        for (before, after), text in joints.items()
    )


def _quoted(text: str) -> str:
    """Return a Go string literal. A Modelfile's parser drops characters that are not printable."""
    literal = json.dumps(text, ensure_ascii=False)
    return "".join(one if one.isprintable() else f"\\U{ord(one):08x}" for one in literal)


def _joints(chat: Chat, chats: Sequence[str], start: str, with_tools: bool = False) -> tuple[Joints, bool]:
    """Return the joints of the chats that the template accepts, and whether each was always the same."""
    functions = [{"name": f"7351{name}", "description": "a", "parameters": _NO_PARAMETERS} for name in "AB"]
    tools = [{"type": "function", "function": function} for function in functions] if with_tools else None
    joints, regular = Joints(), True
    for kinds in chats:
        try:
            text = chat.prompt_text([_message(kind) for kind in kinds.split()], tools).removeprefix(start)
        except InputError:  # Some templates refuse a system prompt, or several calls in a turn.
            continue
        for tool in tools or ():
            text = text.replace(json.dumps(tool), "7351definition9264")
        pieces = _PART.split(text.replace(json.dumps(_ARGUMENTS), "7351arguments9264"))
        for pair, joint in zip(pairwise(["start", *pieces[1::2], "end"]), pieces[::2], strict=True):
            regular &= joints.setdefault(pair, joint) == joint and "7351" not in joint
    return joints, regular


def _message(kind: str) -> dict[str, Any]:
    if kind in ("system", "user", "assistant", "tool"):
        return {"role": kind, "content": f"7351{kind}9264"}
    call = {"name": "7351name9264", "arguments": _ARGUMENTS}
    content = "7351assistant9264" if kind == "explained" else ""
    return {"role": "assistant", "content": content, "tool_calls": [call] * (2 if kind == "calls" else 1)}
