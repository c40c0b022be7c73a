"""Other people's kernels, each with a reference and an example. Their code is read from a folder outside."""

from __future__ import annotations

from fkverify.studies._outside import fla, liger, sglang, torchao, tutorials, unsloth

ENTRIES = {
    entry.name: entry for library in (tutorials, liger, fla, sglang, torchao, unsloth) for entry in library.ENTRIES
}
