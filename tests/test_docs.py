import re
from pathlib import Path

from fleetwatch.model.events import SENTENCES
from fleetwatch.model.health import Urgency
from fleetwatch.model.rules import RULES

ROOT = Path(__file__).parents[1]
SOURCE = "".join(path.read_text() for path in (ROOT / "fleetwatch").rglob("*.py"))


def page(name):
    return (ROOT / "docs" / name).read_text()


def when(rule):
    return ", when idle" if rule.urgency is Urgency.IDLE else ""


def test_every_finding_code_is_listed_with_its_verdict_and_reason():
    listed = page("verdicts.md").partition("| Code | Verdict | Why |\n|---|---|---|\n")[2]
    assert set(listed.splitlines()) == {
        f"| `{code}` | {rule.verdict}{when(rule)} | {rule.why} |" for code, rule in RULES.items()
    }


def test_every_event_has_a_sentence_and_is_listed():
    logged = set(re.findall(r'"((?:machine|action|fleet|hold|order)\.[a-z_]+)"', SOURCE))
    listed = set(re.findall(r"`([a-z]+\.[a-z_]+)`", page("events.md")))
    assert logged <= set(SENTENCES) <= listed


def test_the_tests_that_the_testing_page_names_exist():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", page("contributing/testing.md"))
    assert len(named) >= 20
    assert [name for name in named if f"def {name}(" not in tests] == []


def test_the_files_and_names_in_the_architecture_exist():
    text = page("contributing/architecture.md")
    for path in re.findall(r"`([\w/]+\.(?:py|txt))`", text):
        assert (ROOT / "fleetwatch" / path).exists() or (ROOT / path).exists(), path
    named = re.findall(r"`(\w+)`\s+in\s+`([\w/]+\.py)`", text)
    assert len(named) >= 10
    for name, path in named:
        source = (ROOT / "fleetwatch" / path).read_text()
        assert re.search(rf"(def |class |^){name}\b", source, re.MULTILINE), f"{name} in {path}"


def anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for path in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", path.read_text()):
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {file}#{anchor}")
    assert broken == []
