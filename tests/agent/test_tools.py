"""The tools, and the walls of the workspace."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.agent import commands, diff, rewriting
from forerun.agent.tools import Toolbox
from forerun.agent.workspace import ToolError, Workspace
from tests.support.serving import eventually
from tests.support.system import CAN_LINK, WINDOWS, home_at, needs_links, windows_lacks


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "project"
    (root / "src").mkdir(parents=True)
    (root / ".git").mkdir()
    (root / ".git" / "config").write_text("needle")
    (root / "src" / "a.py").write_bytes(b"one = 1\ntwo = 2  # Needle\n")
    (root / "picture.png").write_bytes(b"\x89PNG\0needle")
    (tmp_path / "project-secret.txt").write_text("needle")
    if CAN_LINK:
        (root / "out").symlink_to(tmp_path)
        (root / "secret").symlink_to(tmp_path / "project-secret.txt")
        (root / "dangling").symlink_to(tmp_path / "new.txt")
    return root


@pytest.fixture
def box(root):
    return Toolbox(Workspace(root), 200)


def use(box, name, **arguments):
    return box.plan(name, arguments).perform()


def test_looking(box, root):
    assert use(box, "list_files") == "picture.png\nsrc/a.py"
    assert use(box, "search_files", text="needle") == "src/a.py:2: two = 2  # Needle"
    assert use(box, "search_files", text="(", path="src/a.py") == "[none]"
    assert use(box, "read_file", path=str(root / "src/a.py"), line=2) == "two = 2  # Needle\n"
    assert not box.plan("read_file", {"path": "src/a.py"}).question


def test_a_long_file_is_read_in_parts(box, root):
    (root / "long").write_text("".join(f"{n:9}\n" for n in range(1, 31)) + "x" * 999)
    assert use(box, "read_file", path="long").endswith("20\n\n[lines 1 to 20 of 31; read on with line=21]")
    assert use(box, "read_file", path="long", line=31) == "x" * 200 + " [the line goes on]"
    assert use(box, "search_files", text="1", path="long").count("\n") < 20


@pytest.mark.parametrize(
    "path",
    [
        "../project-secret.txt",
        "src/../../new.txt",
        *(
            pytest.param(link, marks=needs_links)
            for link in ("secret", "out/project-secret.txt", "out/new.txt", "dangling")
        ),
    ],
)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("read_file", {}),
        ("list_files", {}),
        ("search_files", {"text": "needle"}),
        ("write_file", {"content": "x"}),
        ("edit_file", {"old": "needle", "new": "x"}),
    ],
)
def test_no_file_tool_leaves_the_workspace(box, root, path, name, arguments):
    for spelling in (path, str(root / path)):
        with pytest.raises(ToolError, match="outside the workspace"):
            use(box, name, path=spelling, **arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("read_file", {"path": "none"}, "does not exist"),
        ("read_file", {"path": "pipe"}, "is not a file"),
        ("read_file", {"path": "a\0"}, "not a usable path"),
        ("read_file", {"path": "picture.png"}, "UTF-8"),
        ("write_file", {"path": ".git/hooks/pre-commit", "content": "x"}, "Git's own"),
        ("write_file", {"path": "picture.png", "content": "x"}, "not UTF-8"),
        ("edit_file", {"path": "src/a.py", "old": " = ", "new": "="}, "more than once"),
        ("edit_file", {"path": "src/a.py", "old": "three", "new": "3"}, "is not in"),
        ("edit_file", {"path": "src/a.py", "old": "", "new": "3"}, "is empty"),
    ],
)
def test_refusals(box, root, name, arguments, cause):
    (os.mkdir if WINDOWS else os.mkfifo)(root / "pipe")
    with pytest.raises(ToolError, match=cause):
        use(box, name, **arguments)


def test_a_change_is_shown_first_and_keeps_the_files_form(box, root):
    file = root / "run.bat"
    file.write_bytes(b"\xef\xbb\xbfa\r\nb\r\nc\r\n")
    file.chmod(0o750)
    mode = file.stat().st_mode
    action = box.plan("edit_file", {"path": "run.bat", "old": "b\nc", "new": "B\nB\nc"})
    assert (action.question, "-b\n+B\n+B\n c\n" in action.preview) == ("Write run.bat?", True)
    assert b"B" not in file.read_bytes()
    action.perform()
    assert (file.read_bytes(), file.stat().st_mode) == (b"\xef\xbb\xbfa\r\nB\r\nB\r\nc\r\n", mode)
    use(box, "read_file", path="run.bat")
    use(box, "write_file", path="run.bat", content="x\ny\n")
    assert file.read_bytes() == b"\xef\xbb\xbfx\r\ny\r\n"
    assert not box.plan("write_file", {"path": "run.bat", "content": "x\ny\n"}).question
    use(box, "write_file", path="new/deep.txt", content="é")
    assert (root / "new/deep.txt").read_text(encoding="utf-8") == "é"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\nb  \nc\t\n", b"a\nB\nC\t\n"),
        (b"a\rb\rc\r", b"a\rB\rC\r"),
        (b"a\r\nb\nc\r\n", b"a\r\nB\nC\r\n"),
        (b"a\nb \r\nc\n", b"a\nB\r\nC\n"),
        (b"b \nc\nb\nc\n", b"b \nc\nB\nC\n"),
    ],
)
def test_an_edit_overlooks_how_lines_end_and_leaves_the_other_lines_alone(box, root, before, after):
    (root / "f").write_bytes(before)
    action = box.plan("edit_file", {"path": "f", "old": "b\nc", "new": "B\nC"})
    assert "\n+B\n" in action.preview
    action.perform()
    assert (root / "f").read_bytes() == after


def test_a_passage_that_starts_with_a_line_break_takes_all_of_it(box, root):
    (root / "f").write_bytes(b"a\r\nb\r\n")
    use(box, "edit_file", path="f", old="\nb", new="")
    assert (root / "f").read_bytes() == b"a\r\n"


@pytest.mark.parametrize(
    ("old", "nearest"), [("two = 2 # needle", "two = 2  # Needle"), ("1 two", "one = 1\ntwo = 2  # Needle")]
)
def test_a_missed_edit_is_shown_the_nearest_passage(box, old, nearest):
    with pytest.raises(ToolError, match=f"nearest passage is:\n{nearest}$"):
        use(box, "edit_file", path="src/a.py", old=old, new="")


def test_a_file_is_replaced_only_once_it_has_been_read(box):
    with pytest.raises(ToolError, match="read it first"):
        use(box, "write_file", path="src/a.py", content="x = 1\n")
    use(box, "read_file", path="./src/a.py")
    result = use(box, "write_file", path="src/a.py", content="one = 1\nx = 1")
    assert result == "src/a.py is changed. It now reads:\n```\none = 1\nx = 1\n```"


@pytest.mark.parametrize(("name", "text"), [("a.py", "x = [1]"), ("a.json", "[1]"), ("a.toml", "x = [1]")])
def test_an_edit_that_breaks_the_syntax_is_refused_once(box, root, name, text):
    (root / name).write_text(text)
    with pytest.raises(ToolError, match="would have a syntax error"):
        use(box, "edit_file", path=name, old="]", new="")
    assert (root / name).read_text() == text
    use(box, "edit_file", path=name, old="]", new="")
    use(box, "edit_file", path=name, old="1", new="2")
    assert (root / name).read_text().endswith("[2")


def bump(box, name):
    use(box, "edit_file", path=name, old="1", new="22")


@pytest.mark.skipif(WINDOWS or os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("may_give_away", [True, False])
def test_an_edit_keeps_another_users_file_theirs(box, root, monkeypatch, may_give_away):
    def refuse(*arguments):
        raise PermissionError

    (file := root / "theirs").write_text("x = 1\n")
    os.chown(file, 1234, 5678)
    file.chmod(0o2750)
    if not may_give_away:
        monkeypatch.setattr(os, "chown", refuse)
    bump(box, "theirs")
    status = file.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o7777) == (1234, 5678, 0o2750)
    assert (file.read_text(), list(root.glob(".*.part"))) == ("x = 22\n", [])


@needs_links
def test_an_edit_keeps_hard_and_symbolic_links(box, root):
    (root / "hard").hardlink_to(root / "src/a.py")
    (root / "soft").symlink_to("src/a.py")
    use(box, "read_file", path="soft")
    use(box, "write_file", path="soft", content="short\n")
    assert (root / "soft").is_symlink()
    assert (root / "hard").samefile(root / "src/a.py")
    assert (root / "hard").read_text() == "short\n"


def test_an_edit_keeps_extended_attributes_and_is_still_atomic(box, root):
    file = root / "src/a.py"
    try:
        os.setxattr(file, "user.tag", b"mine")
    except (AttributeError, OSError):
        pytest.skip("no extended attributes here")
    os.utime(file, (0, 0))
    with file.open() as reader:
        bump(box, "src/a.py")
        assert reader.read().startswith("one = 1\n")
    assert (os.getxattr(file, "user.tag"), file.stat().st_mtime > 0) == (b"mine", True)


def test_a_write_in_place_that_fails_is_undone(box, root, monkeypatch):
    outcomes = [OSError("No space left on device"), None]

    def sync(descriptor):
        if problem := outcomes.pop(0):
            raise problem

    (root / "hard").hardlink_to(root / "src/a.py")
    monkeypatch.setattr(rewriting.os, "fsync", sync)
    with pytest.raises(OSError, match="No space"):
        bump(box, "hard")
    assert (root / "hard").read_text() == "one = 1\ntwo = 2  # Needle\n"


@windows_lacks("paths beyond 260 characters, by default")
@pytest.mark.parametrize("name", ["n" * 245, "n" * 255, "é" * 127], ids=len)
def test_the_longest_names(box, root, name):
    use(box, "write_file", path=name, content="x = 1\n")
    bump(box, name)
    assert (root / name).read_text() == "x = 22\n"


def test_the_diff_of_a_long_repetitive_file_compares_only_what_changed(box, root, monkeypatch):
    rows = [f"{n % 300},0\n" for n in range(100_000)]
    (root / "t.csv").write_text("".join([*rows[:50_000], "odd\n", *rows[50_000:]]))
    searched, search = [], diff.difflib.SequenceMatcher.find_longest_match

    def counted(self, *bounds):
        searched.append(len(self.a) * len(self.b))
        return search(self, *bounds)

    monkeypatch.setattr(diff.difflib.SequenceMatcher, "find_longest_match", counted)
    preview = box.plan("edit_file", {"path": "t.csv", "old": "odd", "new": "even"}).preview
    assert preview.splitlines()[2:8] == [
        "@@ -49998,7 +49998,7 @@",
        " 197,0",
        " 198,0",
        " 199,0",
        "-odd",
        "+even",
    ]
    use(box, "read_file", path="t.csv")
    box.plan("write_file", {"path": "t.csv", "content": "".join(rows[::-1])})
    assert searched == [1]


LINES = st.lists(st.sampled_from(["a\n", "b\n", "c\n", "\n"]), max_size=25)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@given(LINES, LINES, LINES, st.sampled_from(["", "end"]))
def test_git_turns_the_old_file_into_the_new_by_the_diff(tmp_path_factory, shared, old, new, end):
    old, new = [*shared, *old, *shared, "old\n"], [*shared, *new, *shared, *filter(None, [end])]
    (file := tmp_path_factory.getbasetemp() / "patched").write_text("".join(old))
    patch = diff.unified_diff("a/patched", "b/patched", old, new)
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=file.parent, check=True, capture_output=True)
    assert file.read_text() == "".join(new)


def test_a_latin_1_file_is_searched_and_read_but_not_changed(box, root):
    (root / "old.c").write_bytes(b"// Ren\xe9\r\nint total;\r\n")
    assert use(box, "search_files", text="total") == "old.c:2: int total;"
    assert use(box, "read_file", path="old.c") == "// Ren\ufffd\nint total;\n"
    with pytest.raises(ToolError, match="not UTF-8"):
        use(box, "edit_file", path="old.c", old="int", new="long")


def test_a_tilde_is_the_home_folder(box, root, monkeypatch):
    for variable in home_at(root.parent).items():
        monkeypatch.setenv(*variable)
    assert use(box, "read_file", path="~/project/src/a.py").startswith("one")
    assert use(box, "write_file", path="~notes", content="x") == "~notes is created."
    with pytest.raises(ToolError, match="outside the workspace"):
        use(box, "write_file", path="~/notes", content="x")


@pytest.mark.skipif(not commands._BASH, reason="needs bash")
def test_commands_run_in_bash(box):
    assert use(box, "run_command", command="source /dev/null && echo {a,b}") == "a b\n[exit status 0]"


@needs_links
def test_what_changes_while_the_user_is_asked_is_not_overwritten(box, root, tmp_path):
    edit = box.plan("edit_file", {"path": "src/a.py", "old": "one", "new": "uno"})
    create = box.plan("write_file", {"path": "later/new.txt", "content": "x"})
    (root / "src/a.py").write_text("the user's own")
    (root / "later").symlink_to(tmp_path)
    with pytest.raises(ToolError, match="in the meantime"):
        edit.perform()
    with pytest.raises(ToolError, match="outside the workspace"):
        create.perform()


def python(root, code):
    """A command that runs this code, in any shell."""
    (root / "script.py").write_text(code)
    return f'"{Path(sys.executable).as_posix()}" script.py'


def test_commands(box, root):
    code = "import os, sys; print(*os.listdir('src'), sys.stdin.read(), sep='', flush=True); sys.exit('oh')"
    assert use(box, "run_command", command=f"{python(root, code)} || exit 3") == "a.py\noh\n[exit status 3]"
    flood = use(box, "run_command", command=python(root, "print('A' + 'x' * 10**6 + 'Z', end='')"))
    assert (flood[0], "999802 bytes left out" in flood, flood[-17:]) == ("A", True, "Z\n[exit status 0]")


@pytest.mark.parametrize(("rest", "ending"), [("child.wait()", "[stopped after"), ("", "[exit status 0]")])
def test_all_that_a_command_starts_ends_with_it(box, root, monkeypatch, rest, ending):
    code = f"""
import pathlib, subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(child.pid, flush=True)
pathlib.Path("started").touch()
{rest}
"""
    clock = iter(lambda: 1000 * bool(rest and (root / "started").exists()), None)
    monkeypatch.setattr(commands, "time", SimpleNamespace(monotonic=partial(next, clock)))
    child, last = use(box, "run_command", command=python(root, code)).splitlines()
    assert last.startswith(ending)
    eventually(
        lambda: (
            int(child) not in [p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"]
        )
    )


def test_cmd_is_not_given_lines_that_it_would_drop(box, monkeypatch):
    monkeypatch.setattr(commands, "_USES_CMD", True)
    with pytest.raises(ToolError, match="only the first line"):
        use(box, "run_command", command="echo a\necho b")
