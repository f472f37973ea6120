"""Which projections `lora.targets` names: by role, by our name, or by a Hugging Face model's name."""

from isotron.config.families import family_named
from isotron.roles import BLOCK_MATRICES, Role

EVERY = "all-linear"
"""This is PEFT's word for all the blocks' projections."""


def spellings(name: str, role: Role, family: str) -> set[str]:
    """Return the targets that choose a projection."""
    if role not in BLOCK_MATRICES:
        return set()
    theirs = (form.weight_names.get(name, name) for form in family_named(family).hugging_face)
    return {name, role.value, EVERY, *theirs}


def is_target(targets: tuple[str, ...], name: str, role: Role, family: str) -> bool:
    return not spellings(name, role, family).isdisjoint(targets)
