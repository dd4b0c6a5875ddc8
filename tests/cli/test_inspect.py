"""`inspect`: judge a saved file."""

from tests.cli.helpers import run_listing_imports
from tests.support.smi import card, xml


async def test_a_fault_is_one_sentence_and_exit_1(fleetwatch, tmp_path):
    (tmp_path / "smi.xml").write_text(xml(card(), card(volatile=2)) * 2)
    result = await fleetwatch("inspect", "smi.xml")
    assert result.code == 1
    assert result.out.splitlines() == [
        "move",
        "  move     ecc.uncorrectable: GPU 1 has had 2 uncorrectable ECC errors in this boot; "
        "the remedy is a move to new hardware.",
    ]


async def test_standard_input_with_named_columns(fleetwatch):
    columns = "index,ecc.errors.uncorrected.volatile.total"
    result = await fleetwatch("inspect", "-", "--json", "--columns", columns, stdin=b"0, 0\n")
    assert result.code == 0, result.out + result.err
    assert result.json == {"verdict": "healthy", "findings": []}


async def test_a_missing_file_is_exit_2(fleetwatch):
    result = await fleetwatch("inspect", "absent.log")
    assert result.code == 2, result.out + result.err
    assert result.err == "fleetwatch: cannot read absent.log: No such file or directory\n"


def test_it_loads_nothing_slow(tmp_path):
    (tmp_path / "smi.xml").write_text(xml(card()))
    result, loaded = run_listing_imports("inspect", "smi.xml", "--json", cwd=tmp_path)
    assert result.stdout == '{"verdict": "healthy", "findings": []}\n'
    assert not loaded & {"typer", "pydantic", "asyncio"}
