"""Names a stage by a digest of everything that decides its result.

The digest covers:

- the value of every image, weight and setting among the inputs;
- what each of a user's models, attacks and threats computes, as `behaviours_in` reports it;
- a user's code that the inputs or the stage's function reach (`fingerprints.objects`);
- the jaxdef modules that they reach, and those modules' imports (`fingerprints.sources`).

If something cannot be fingerprinted, the stage gets a random name, and so is never reused. With
several JAX processes, all take the first one's name for a stage.
"""

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxdef.core.runtime import hosts
from jaxdef.storage.fingerprints.digests import digest_of_text
from jaxdef.storage.fingerprints.objects import Identity
from jaxdef.storage.fingerprints.sources import Sources


class StageKey(NamedTuple):
    """What was learnt about a stage's inputs while naming it."""

    inputs: Any
    inputs_digest: str
    identity: Identity
    """It hashed the inputs, so it knows their parts, and which could not be identified."""
    is_common: bool = True
    """Whether every process has the same inputs and code."""

    def inputs_have_changed(self) -> bool:
        """Whether the inputs have been modified in place since the stage was named."""
        return Identity().of(self.inputs) != self.inputs_digest


def random_name(name: str) -> str:
    """A full name that no stored stage has."""
    return f"{name}-{secrets.token_hex(8)}"


def short_name(stage: str) -> str:
    """A stage's full name without its digest."""
    return stage.rpartition("-")[0]


def _from_first_process(text: str) -> str:
    return str(hosts.from_first(lambda: [text])[0])


class KeyMaker:
    """Names the stages of one run. Every process must make the same calls."""

    def __init__(self, behaviours_in: Callable[[Any], Any]) -> None:
        self._behaviours_in = behaviours_in
        self._sources = Sources()

    def key(self, name: str, inputs: Any, function: Any, closure: Any) -> tuple[str, StageKey]:
        """Return the stage's full name, `name-digest`, and its key.

        `function` counts with the values that it has captured, and `closure` by its code alone.
        Either may be None.
        """
        # Trace before hashing, since tracing runs a user's code, which may fill its own caches.
        behaviours = self._behaviours_in(inputs)
        identity = Identity()
        hashed = (inputs, function)
        inputs_digest = identity.of(hashed)
        digests = [inputs_digest, identity.of(behaviours), self._code_digest(identity, closure)]
        stage = f"{name}-{digest_of_text(''.join(digests))[:16]}"
        is_common = hosts.agree(
            lambda: "unidentified" if identity.unidentified else stage, about=name
        )
        stage = _from_first_process(random_name(name) if identity.unidentified else stage)
        return stage, StageKey(hashed, inputs_digest, identity, is_common)

    def code_version(self, closure: Callable[[], Any]) -> str:
        """A digest of a closure's code alone, for a stage that was named without it."""
        identity = Identity()
        digest = digest_of_text(self._code_digest(identity, closure))
        return _from_first_process(secrets.token_hex() if identity.unidentified else digest)

    def _code_digest(self, identity: Identity, closure: Any) -> str:
        """Covers the closure's code, and every jaxdef module that `identity` has reached."""
        closure_digest = identity.of_code(closure)  # This may add to `identity.modules`.
        return closure_digest + self._sources.digest(identity.modules)
