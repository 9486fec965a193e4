"""What the manual says of links, options and fields, against the files and the code."""

import ast
import inspect
import json
import re

import pytest
import yaml

import lit_data
from tests.manual.pages import NOTEBOOKS, PAGES, ROOT, names, prose, table

DOCS = ROOT / "docs"
COMMON = set(inspect.signature(lit_data.BaseDataModule).parameters)
FAMILIES = {
    "captioned": (["CaptionedDataModule"], ["CaptionedBatch"]),
    "region": (["RegionDistillDataModule"], ["RegionBatch"]),
    "subject": (["SubjectPromptDataModule"], ["SubjectBatch"]),
    "quadruped": (["QuadrupedDataModule"], ["QuadrupedBatch"]),
    "super_resolution": (
        ["TextToImageDataModule", "SuperResolutionDataModule"],
        ["TextToImageBatch", "SuperResolutionBatch"],
    ),
    "tar_captions": (["TarCaptionDataModule"], ["TarCaptionBatch"]),
}


def parameters(*class_names):
    signatures = (inspect.signature(getattr(lit_data, name)) for name in class_names)
    return {name: p.default for each in signatures for name, p in each.parameters.items()}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def literal_defaults(rows):
    """The defaults that a table gives as Python values. Others are described in words."""
    for cells in rows:
        try:
            values = ast.literal_eval(f"[{cells[1].replace('`', '')}]")
        except (ValueError, SyntaxError):
            values = names(cells[1]) if re.fullmatch(r"`[a-z]+`", cells[1]) else []
        if len(values) == len(names(cells[0])):
            yield from zip(names(cells[0]), values, strict=True)


def assert_same_defaults(rows, defaults):
    documented = {name: value for name, value in literal_defaults(rows) if name in defaults}
    assert documented
    assert documented == {name: defaults[name] for name in documented}


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = "".join(row[0] for row in table(ROOT / "README.md", "## Manual"))
    assert set(re.findall(r"docs/(\w+\.md)", listed)) == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_options_and_defaults_are_those_of_its_signature(family):
    page, defaults = DOCS / f"{family}.md", parameters(*FAMILIES[family][0])
    rows = table(page, "## Options")
    assert {name for row in rows for name in names(row[0])} <= set(defaults)
    assert set(defaults) - COMMON <= set(names(prose(page)))
    assert_same_defaults(rows, defaults)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_batch_table_has_the_fields_of_its_batch(family):
    documented = {
        name for row in table(DOCS / f"{family}.md", "## Batch") for name in names(row[0])
    }
    kinds = [getattr(lit_data, name) for name in FAMILIES[family][1]]
    fields = {field for kind in kinds for field in kind.__annotations__}
    assert documented == fields - {"is_padding", "variant"}  # Every family's, so not on its page.


@pytest.mark.parametrize(
    ("name", "page", "heading", "number", "column"),
    [
        ("BaseDataModule", "options", "## Arguments", 0, 0),
        ("LoaderOptions", "options", "## Arguments", 1, 0),
        ("FeatureWriter", "features", "## Writing", 0, 0),
        ("MixedDataModule", "mixtures", "## Options", 0, 0),
        ("Degradation", "super_resolution", "### Degradation", 0, 1),
        ("SubjectFilter", "subject", "## Selection", 0, 2),
    ],
)
def test_a_table_of_arguments_is_complete(name, page, heading, number, column):
    rows = [row[column:] for row in table(DOCS / f"{page}.md", heading, number)]
    assert {name for row in rows for name in names(row[0])} == set(parameters(name))
    if page in ("options", "super_resolution"):
        assert_same_defaults(rows, parameters(name))


def departures(module):
    """A config's settings that are neither defaults nor paths, as the manual spells them."""
    if "sources" in (arguments := module["init_args"]):
        return {each for source in arguments["sources"].values() for each in departures(source)}
    defaults = parameters(module["class_path"].removeprefix("lit_data."))
    return {
        f"{name}={json.dumps(value) if isinstance(value, str) else value}"
        for name, value in arguments.items()
        if (tuple(value) if isinstance(value, list) else value) != defaults[name]
        and "/" not in str(value)
        and name != "num_workers"
    }


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/papers/*")), ids=lambda path: path.stem)
def test_a_page_says_what_to_set_for_each_paper(path):
    assert f"`{path.stem}`" in prose(DOCS / "papers.md")
    pages = (prose(DOCS / f"{family}.md").split("\n## ") for family in FAMILIES)
    (section,) = (
        part
        for parts in pages
        for part in parts
        if f"`{path.stem}`" in part and part.startswith("The paper")
    )
    settings = departures(yaml.safe_load(path.read_text())["data"])
    if "starflow" in path.stem:  # The page gives the batch of all ranks.
        settings = {each for each in settings if not each.startswith("batch_size")}
    rows = re.findall(rf"^\| (?:All|`{path.stem}`) \|.*", section, re.MULTILINE)
    section = "".join(rows) or section  # A page with one paper has no row for it.
    assert settings
    assert [each for each in settings if f"`{each}`" not in section] == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_no_outputs_and_one_line_to_change(path):
    code = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code)
    assert sum("# Your data here." in line for cell in code for line in cell["source"]) == 1


def test_the_files_that_the_architecture_names_exist_and_it_names_every_layer():
    named = set(re.findall(r"`([\w/]+(?:\.pyi?|/))`", prose(DOCS / "architecture.md")))
    package = ROOT / "lit_data"
    folders = ROOT, package, package / "loading", package / "families/tar_captions"
    assert [name for name in named if not any((f / name).exists() for f in folders)] == []
    layers = (path for path in package.iterdir() if path.name[0] != "_" and path.suffix != ".typed")
    assert {path.name + "/" * path.is_dir() for path in layers} <= named
