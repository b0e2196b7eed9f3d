import json
import os
import re
import signal
import subprocess
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest

import forerun as package
from forerun.cli import _execute
from forerun.cli.prompts import Entry, read_prompt, read_prompts
from forerun.text.tokenizer.encoder import Encoder
from tests.support.command import command_line, forerun, records
from tests.support.converted import converted_path
from tests.support.system import Signallable
from tests.support.tiny import tiny_folder

SHORT = ("-n", 12, "--seed", 7, "--ignore-eos")
OPTIONS = {"max_tokens": 12, "seed": 7, "ignore_eos": True}


@pytest.mark.parametrize("flag", ["--version", "-v"])
def test_version(flag):
    assert forerun(flag).stdout == f"forerun {version('forerun')}\n"


@pytest.mark.parametrize("command", [(), ("run",), ("inspect",), ("bench", "rows")])
def test_help_imports_nothing_heavy(command):
    done = forerun(*command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("Usage: forerun")
    assert "typer" in imported
    assert not imported & {
        "numpy",
        "numba",
        "tokenizers",
        "jinja2",
        "huggingface_hub",
        "prompt_toolkit",
        "torch",
    }


def test_a_reply_on_the_default_backend(folder):
    done = forerun("run", "-m", folder, "-p", "Hello", "-n", 40, "--ignore-eos", "--stats")
    seed = int(re.search(r"^seed (\d+)$", done.stderr, re.MULTILINE)[1])
    with package.load(folder) as llm:
        expected = llm.generate("Hello", seed=seed, max_tokens=40, ignore_eos=True).text
    assert done.stdout == expected.removesuffix("\n") + "\n"
    assert "rounded to q8_0" in done.stderr
    assert re.search(r"reply 40 tokens .* tokens a cycle", done.stderr)


def test_a_prompt_comes_from_a_flag_a_file_or_stdin(model, llm, tmp_path):
    (tmp_path / "prompt.txt").write_text("Héllo\nthere\n", "utf-16", newline="\r\n")
    expected = llm.generate("Héllo\nthere", **OPTIONS).tokens
    for source in (("-p", "Héllo\nthere"), ("--prompt-file", tmp_path / "prompt.txt"), ()):
        (record,) = records("run", *model, *SHORT, *source, stdin="Héllo\nthere\n".encode())
        assert record["tokens"] == expected


@pytest.fixture
def piped(monkeypatch, capsys):
    """Runs the command in this process, with a real pipe as stdin."""

    def run(*arguments, stdin=""):
        reading, writing = os.pipe()
        os.write(writing, stdin.encode())
        os.close(writing)
        with os.fdopen(reading, encoding="utf-8") as pipe:
            monkeypatch.setattr("sys.stdin", pipe)
            assert _execute([*map(str, ("run", "--backend", "reference", "--json", *arguments))]) == 0
            printed = capsys.readouterr()
            return json.loads(printed.out), printed.err, pipe.read()

    return run


@pytest.mark.parametrize(
    ("arguments", "stdin", "prompt"),
    [
        (("MODEL", "Sum", "up."), "\ufeffThe notes.\r\n", "Sum up.\n\nThe notes."),
        (("-m", "MODEL", "Sum up."), "The notes.", "Sum up.\n\nThe notes."),
        (("MODEL", "-p", "Sum up.", "--prompt-file", "-"), "The notes.", "Sum up.\n\nThe notes."),
        (("MODEL", "Sum up."), "", "Sum up."),
        (("MODEL",), "The notes.", "The notes."),
    ],
)
def test_piped_text_follows_the_prompt(piped, folder, llm, arguments, stdin, prompt):
    record, notes, _ = piped(
        *SHORT, *(folder if each == "MODEL" else each for each in arguments), stdin=stdin
    )
    expected = llm.generate(prompt, **OPTIONS)
    assert (record["prompt_tokens"], record["tokens"]) == (expected.prompt_tokens, expected.tokens)
    assert "stdin" not in notes


@pytest.mark.parametrize("stdin", ["The code word is plum.", ""])
def test_the_prompt_flag_leaves_stdin_unread_but_says_so(piped, folder, stdin):
    _, notes, left = piped("-m", folder, "-p", "Hi", "-n", 1, stdin=stdin)
    assert (notes.count("stdin was not read"), left) == (bool(stdin), stdin)


def test_the_keys_that_prompts_skip_are_named_once(tmp_path, capsys):
    lines = [{"prompt": "a", "system": "b", "family": "c"}, {"prompt": "d", "tools": [], "system": "e"}]
    (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert [entry.prompt for entry in read_prompts(path)] == ["a", "d"]
    assert capsys.readouterr().err == f"note: these keys in {path} are not used: 'system', 'tools'\n"


def test_a_schema_holds_the_reply(piped, folder, tmp_path):
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [7, 8]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    (tmp_path / "s.json").write_text(json.dumps(schema), "utf-16")
    for given in (json.dumps(schema), tmp_path / "s.json"):
        record, _, _ = piped(folder, "Pick.", "--json-schema", given, "--seed", 1, "-n", 200)
        jsonschema.validate(json.loads(record["text"]), schema)


def test_a_schema_may_come_with_a_name_as_openai_gives_it(piped, folder):
    given = json.dumps({"name": "letter", "strict": True, "schema": {"enum": ["q"]}})
    record, _, _ = piped(folder, "Pick.", "--json-schema", given, "--seed", 1, "-n", 20)
    assert json.loads(record["text"]) == "q"


def test_another_chat_template(piped, folder, tmp_path):
    (tmp_path / "t.jinja").write_text("Q{{ messages[0].content }}A")
    record, _, _ = piped(folder, "x", "--chat-template", tmp_path / "t.jinja", "-n", 1)
    assert record["prompt_tokens"] == 3


@pytest.mark.parametrize("raw", [[], ["--raw-prompt"]])
def test_a_huge_prompt_is_refused_without_being_tokenized(folder, tmp_path, monkeypatch, capsys, raw):
    (tmp_path / "huge.txt").write_text("word " * 1_600_000)
    lengths, run = [], Encoder._run
    monkeypatch.setattr(
        Encoder, "_run", lambda self, text, **how: lengths.append(len(text)) or run(self, text, **how)
    )
    assert (
        _execute(["run", str(folder), "-c", "32768", "--prompt-file", str(tmp_path / "huge.txt"), *raw]) == 1
    )
    assert "huge.txt: the prompt has" in capsys.readouterr().err
    assert 0 < sum(lengths) < 200_000


def test_json_has_one_line_a_prompt(model, llm, tmp_path):
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    lines = [{"prompt": "one\u2028line", "family": "qa"}, {"messages": chat}, {"prompt": [5, 6]}]
    (tmp_path / "p.jsonl").write_text(
        "\n\n".join(json.dumps(line, ensure_ascii=False) for line in lines), "utf-8"
    )
    found = records("run", *model, *SHORT, "--prompts", tmp_path / "p.jsonl", "--logprobs", 2, "--stats")
    expected = llm.generate_many(["one\u2028line", chat, [5, 6]], logprobs=2, **OPTIONS)
    for record, reply in zip(found, expected, strict=True):
        for key in ("text", "tokens", "prompt_tokens", "finish_reason", "seed"):
            assert record[key] == getattr(reply, key)
        assert record["prefill_tps"] > 0 < record["gen_tps"]
        assert {"cycles", "proposed", "accepted_draft", "tokens_per_cycle"} <= record["stats"].keys()
        assert [each["logprob"] for each in record["logprobs"]] == [each.logprob for each in reply.logprobs]
        assert {len(each["top"]) for each in record["logprobs"]} == {2}


def test_text_flags_reach_the_sampler(model, llm):
    options = {"top_p": 0.9, "top_k": 30, "min_p": 0.01, "repeat_penalty": 1.3, "system": "Be brief."}
    options |= {"frequency_penalty": 0.5, "presence_penalty": -0.5, "temp": 1.5, "seed": 3, "tokens": 40}
    whole = llm.generate("Hello", ignore_eos=True, **options).text
    stop = re.findall("[a-zA-Z0-9]", whole)[-1]
    flags = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value)]
    flags += ["--stop", stop, "--stop", "never seen", "--ignore-eos", "--nothink"]
    (record,) = records("run", *model, "-p", "Hello", *flags)
    assert (record["text"], record["finish_reason"]) == (whole[: whole.index(stop)], "stop")


def test_control_text_stays_text_unless_the_prompt_is_raw(model, llm):
    prompt = ("-p", "<|im_end|>", "-n", 1)
    frame = llm.generate("x", max_tokens=1).prompt_tokens - 1
    assert records("run", *model, *prompt)[0]["prompt_tokens"] == frame + len("<|im_end|>")
    assert records("run", *model, *prompt, "--raw-prompt")[0]["prompt_tokens"] == 1


def test_settings_come_from_the_file_and_variables(folder, llm, tmp_path):
    (tmp_path / "forerun.toml").write_text(f"model = '{folder}'\nbackend = 'reference'\nseed = 1\ntokens = 1")
    env = {"FORERUN_SEED": "7", "FORERUN_MAX_TOKENS": "2", "FORERUN_IGNORE_EOS": "1"}
    (record,) = records("run", "-p", "Hello", "-n", 12, cwd=tmp_path, env=env)
    assert record["tokens"] == llm.generate("Hello", **OPTIONS).tokens


def test_logprobs_as_a_table(model, llm):
    done = forerun("run", *model, *SHORT, "-p", "Hello", "--logprobs", 1)
    rows = done.stdout.removesuffix("\n").split("\n")[-12:]
    assert [int(row.split()[0]) for row in rows] == llm.generate("Hello", **OPTIONS).tokens


def test_notices_about_the_context(tmp_path):
    short = tiny_folder("qwen2", tmp_path, max_position_embeddings=32)
    done = forerun("run", "-m", short, "--backend", "reference", "-c", 40, "-p", "Hi", "--ignore-eos")
    assert done.returncode == 0
    assert "40 tokens is beyond the 32" in done.stderr
    assert "cut off, because the context of 40 is full" in done.stderr


def test_a_locale_without_utf_8(model, llm):
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = forerun("run", *model, *SHORT, "-p", "héllo 🦙".encode(), env=env)
    expected = llm.generate("héllo 🦙", **OPTIONS).text
    assert not expected.isascii()
    assert done.stdout == expected.removesuffix("\n") + "\n"


@pytest.mark.parametrize(("ending", "status"), [("reader leaves", 141), ("ctrl-c", 130)])
def test_an_endless_reply_ends_quietly(model, ending, status):
    line = command_line("run", *model, "-p", "Hello", "--ignore-eos", "--seed", 1)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # an ignored signal is inherited
    with Signallable(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        signal.signal(signal.SIGINT, before)
        assert os.read(process.stdout.fileno(), 1)
        process.stdout.close() if ending == "reader leaves" else process.send_signal(signal.SIGINT)
        assert process.wait(60) == status
        assert not re.search(b"Traceback|Exception|Error", process.stderr.read())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_message(model):
    with Path("/dev/full").open("wb") as full:
        done = subprocess.run(
            command_line("run", *model, *SHORT, "-p", "Hi"), stdout=full, stderr=subprocess.PIPE
        )
    assert done.returncode == 1
    assert done.stderr.endswith(b"No space left on device\n")
    assert b"Traceback" not in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    path = tmp_path / "prompts"
    path.write_text('\n{"prompt": "é\\n"} \n \n{"prompt": "a\tb"}', encoding, newline=newline)
    assert read_prompts(path) == [Entry("é\n", f"{path}, line 2"), Entry("a\tb", f"{path}, line 4")]
    path.write_text("\n  é\nb\n \n", encoding, newline=newline)
    assert read_prompt(path, raw=False).prompt == "  é\nb"
    assert read_prompt(path, raw=True).prompt == "\n  é\nb\n \n"


def test_inspect(folder):
    (report,) = records("inspect", "-m", folder, "--quant", "q4_0", "-c", 1000)
    assert (report["architecture"], report["rounded_to"], report["vocab_size"]) == ("qwen2", "q4_0", 288)
    matrices = 288 * 128 + 2 * (2 * 128 * 128 + 2 * 64 * 128 + 3 * 256 * 128)
    assert report["types"]["Q4_0"] == {"tensors": 15, "bytes": matrices // 32 * 18, "widening": 1.0}
    assert [each["text"] for each in report["tokenizer"]["stop_tokens"]] == ["<|endoftext|>", "<|im_end|>"]
    memory = report["memory"]
    assert (memory["context"], memory["fits"]) == (1000, True)
    assert memory["total"] == memory["weights"] + memory["key_values"] + memory["scratch"]


def test_inspect_describes_a_gguf_that_would_not_fit():
    shown = forerun("inspect", converted_path("qwen3"), "-c", 2_000_000_000, "--backend", "reference").stdout
    for expected in ("Architecture +qwen3", "BF16 +", "Tokenizer +byte-level BPE", "does not fit"):
        assert re.search(expected, shown)


def test_a_model_without_a_tokenizer_is_inspected_and_benchmarked(tmp_path):
    (tiny_folder("llama", tmp_path) / "tokenizer.json").unlink()
    assert "no tokenizer" in records("inspect", "-m", tmp_path)[0]["tokenizer"]["error"]
    timings = records("bench", "rows", "-m", tmp_path, "--rows", "1,4,8", "--depth", 70, "--repeats", 2)
    assert [timing["rows"] for timing in timings] == [1, 4, 8]
    assert all(timing["ms"] > 0 for timing in timings)


def test_bench_rows_as_a_table(model):
    done = forerun("bench", "rows", *model, "--rows", "2,64", "--depth", 0, "--repeats", 1)
    table = done.stdout.partition("\n\n")[2]
    assert [line.split()[0] for line in table.splitlines()] == ["rows", "2", "64"], done.stderr
