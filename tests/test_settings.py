import json

import pytest

from hf_lr_extras.schedules import make_schedule
from hf_lr_extras.settings import InputError, parse_mapping, read_mapping


def repeated(opening, closing):
    """Nine levels, each of which names the one before ten times."""
    levels = (f"l{n}: &l{n} {opening}{', '.join([f'*l{n - 1}'] * 10)}{closing}\n" for n in range(1, 10))
    return "l0: &l0 {a: 1}\n" + "".join(levels)


PAST_THE_LIMITS = {
    "aliases": (repeated("[", "]"), "limit of 20,000 values"),
    "merges": (repeated("{<<: [", "]}"), "limit of 20,000 values"),
    "deep brackets": ("a: " + "[" * 1000 + "]" * 1000, "limit of 32 levels"),
    "deep blocks": ("".join(" " * n + "a:\n" for n in range(1000)), "limit of 32 levels"),
    "deep aliases": ("l0: &l0 []\n" + "".join(f"l{n + 1}: &l{n + 1} [*l{n}]\n" for n in range(40)), "32 levels"),
    "a phase that holds itself": ("phases: &p [{name: sequence, phases: *p}]", "holds itself"),
    "long": ("a: 1\n" + "#" * 1_000_000, "limit of 1,000,000 characters"),
    "repeated text": (f"a: &a {'x' * 2000}\nb: [{'*a, ' * 600}]", "limit of 1,000,000 characters"),
    "no date": ("a: 2024-13-45", "month"),
    "no key": ("{[[1]]: 2}", "hashable"),
}


@pytest.mark.parametrize("case", PAST_THE_LIMITS)
def test_text_and_files_past_the_limits(tmp_path, case):
    text, message = PAST_THE_LIMITS[case]
    with pytest.raises(InputError, match=f"^lr_groups.*{message}"):
        parse_mapping(text, "lr_groups")
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"a\.yaml.*{message}"):
        read_mapping(tmp_path / "a.yaml")


def test_python_values_past_the_limits():
    itself = {"name": "sequence"}
    itself["phases"] = [itself]
    shared = [1]
    for _ in range(20):
        shared = [shared] * 10
    for settings, message in ((itself, "holds itself"), ({"name": "sequence", "phases": shared}, "20,000 values")):
        with pytest.raises(InputError, match=f"^lr_scheduler_kwargs: .*{message}"):
            parse_mapping(settings, "lr_scheduler_kwargs")
        with pytest.raises(InputError, match=f"^sequence: .*{message}"):
            make_schedule(**settings)


def test_the_limits_themselves_and_ordinary_aliases_are_read():
    deepest = '{"a": ' * 32 + "1" + "}" * 32
    assert parse_mapping(deepest, "") == json.loads(deepest)
    most = {"a": list(range(19_997))}  # The mapping, its key and the list count too.
    assert parse_mapping(most, "") == most
    with pytest.raises(InputError, match="20,000 values"):
        parse_mapping({"a": list(range(19_998))}, "")
    merged = parse_mapping("a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}\nc: *base", "")
    assert merged == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}, "c": {"x": 1, "y": 2}}
