"""Batching must neither make a clash nor hide a mistake."""

import shutil

import pytest

import tidy
import unity
from cxx_source import ROOT


def write(folder, **texts):
    folder.mkdir(exist_ok=True)
    paths = [folder / name.replace("_", ".") for name in texts]
    for path, text in zip(paths, texts.values(), strict=True):
        path.write_text(text)
    return paths


@pytest.mark.parametrize(
    "declaration",
    [
        "namespace { int Helper(int x) { return x; } }",
        "static int Helper() { return 1; }",
        "constexpr int Helper = 1;",
        "namespace { struct Helper final : Base<int> {}; }",
        "namespace { enum { kFirst, Helper }; }",
        "namespace { template <int N = 4> std::function<Status(int)> Helper() {} }",
        "using Helper = int;",
    ],
)
def test_a_private_name_clashes_only_within_its_namespace(tmp_path, declaration):
    a, b, c = write(
        tmp_path,
        a_cc=f"namespace x::one {{ {declaration} }}",
        b_cc=f"namespace x::one {{ {declaration} }}",
        c_cc=f"namespace x::two {{ {declaration} }}",
    )
    assert unity.make_batches([a, b, c]) == [[a, c], [b]]


def test_using_declarations_clash_unless_they_are_the_same(tmp_path):
    a, b, c = write(tmp_path, a_cc="using x::File;", b_cc="using y::File;", c_cc="using x::File;")
    assert unity.make_batches([a, b, c]) == [[a, c], [b]]


def test_a_missing_include_is_not_made_up_for(tmp_path):
    _, a, b, c = write(
        tmp_path,
        a_h="namespace x { int Shared(); }",
        a_cc='#include "a.h"\nnamespace x { int Shared() { return 1; } }',
        b_cc="namespace x { int B() { return Shared(); } }",
        c_cc='#include "a.h"\nnamespace x { int C() { return Shared(); } }',
    )
    assert unity.make_batches([a, b, c]) == [[a, c], [b]]


@pytest.mark.skipif(not shutil.which(tidy.TIDY[0]), reason="there is no clang-tidy-22")
@pytest.mark.parametrize(
    ("first", "finding"),
    [
        ("int Fine();", None),
        ("int bad_name();", "readability-identifier-naming"),
        ("namespace x { int Unused(); }\nusing x::Unused;", "misc-unused-using-decls"),
        ("namespace x {}\nnamespace y = x;", "misc-unused-alias-decls"),
        ('#include "a.h"\n#include "a.h"', "readability-duplicate-include"),
    ],
)
def test_clang_tidy_checks_every_file_of_a_batch(tmp_path, capfd, first, finding):
    shutil.copy(ROOT / ".clang-tidy", tmp_path)
    _, *sources = write(tmp_path / "server", a_h="", a_cc=first + "\n", b_cc="int Last();\n")
    assert tidy.main(1, "-- -std=c++20", sources) == (finding is None)
    output = capfd.readouterr().out
    assert finding in output if finding else output == ""
