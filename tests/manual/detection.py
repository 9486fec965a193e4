"""The manual's detection family, as a module that workers and ranks can import."""

from tests.manual.pages import ROOT, blocks

CODE = [code for kind, code in blocks(ROOT / "docs/new_family.md") if kind == "python"][1]
exec(CODE)
