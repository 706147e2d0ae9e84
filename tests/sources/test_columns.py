from itertools import permutations

import pytest

from mm_assets.sources.columns import ColumnTypes, as_number, cast


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (["5.5", "6", None], "float", [5.5, 6.0, None]),
        (["1e-05", "NA", float("nan")], "float", [1e-05, None, None]),
        (["7", -1], "int", [7, -1]),
        (["007", "7"], "str", ["007", "7"]),
        (["1e5", "NA"], "str", ["1e5", "NA"]),
        (["TRUE", False], "bool", [True, False]),
        ([True, 2], "str", ["true", "2"]),
        ([2**60 + 1, 0.5], "str", [str(2**60 + 1), "0.5"]),
        ([2**64], "str", [str(2**64)]),
        ([["é", 1], {"a": None}], "str", ['["é", 1]', '{"a": null}']),
        ([None], "str", [None]),
    ],
)
def test_a_column_has_one_type_whatever_its_order(values, kind, expected):
    for order in permutations(values):
        types = ColumnTypes()
        for value in order:
            types.observe({"x": value})
        assert types.types() == {"x": kind}
    assert repr([cast(value, kind) for value in values]) == repr(expected)


def test_kept_urls_lose_their_secrets():
    url = "https://me:SECRET@example.org/a.jpg?token=SECRET"
    for value in (url, f"see {url}", {"links": [url]}):
        assert "SECRET" not in cast(value, "str")
        assert "example.org/a.jpg" in cast(value, "str")


def test_only_finite_numbers_are_numbers():
    assert [as_number(value) for value in (" 5.5", "007", 3, True)] == [5.5, 7, 3, 1]
    assert {as_number(value) for value in ("1234,5", "1.234,5", "1\xa0234,5", "1,234.5")} == {1234.5}
    assert {as_number(value) for value in ("1,234", None, "", "inf", "1_0", [1], 10**400)} == {None}
