"""Have real coding clients take a turn against the server, with the settings of docs/server.md.

    python -m tools.try_clients BIN_FOLDER [MODEL] [--only claude,codex,opencode]

With a model, each client asks it a question. Without one, a scripted model has each read a file through its
own tool, and repeats what came back. Clients get an empty home and none of this environment; on Linux,
run it all under `unshare -n` (with `ip link set lo up`) to leave them nothing but loopback.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.chats import chat_folder, chat_model, spelled
from tests.support.scripted import Scripted
from tests.support.serving import served_here
from tests.support.vocabularies import smollm_folder

CONTEXT = 32768
SECRET = "marmalade"


def claude(url, home, question):
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "any",
        "ANTHROPIC_MODEL": "forerun",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "4096",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    return ["-p", question], variables


def codex(url, home, question):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        f'model = "forerun"\nmodel_provider = "forerun"\nmodel_context_window = {CONTEXT}\n'
        "check_for_update_on_startup = false\n[analytics]\nenabled = false\n[feedback]\nenabled = false\n"
        f'[model_providers.forerun]\nname = "Forerun"\nbase_url = "{url}/v1"\nwire_api = "responses"\n'
    )
    return ["exec", "--skip-git-repo-check", question], {}


def opencode(url, home, question):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"local": {"limit": {"context": CONTEXT, "output": 4096}}},
    }
    config = {
        "model": "forerun/local",
        "provider": {"forerun": provider},
        "autoupdate": False,
        "share": "disabled",
    }
    switches = ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    variables = {f"OPENCODE_DISABLE_{name}": "1" for name in switches}
    return ["run", question], variables | {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}


CLIENTS = {"claude": claude, "codex": codex, "opencode": opencode}


def reading(client, file):
    return {
        "claude": ("Read", {"file_path": str(file)}),
        "codex": ("exec_command", {"cmd": f"cat {file.name}"}),
        "opencode": ("read", {"filePath": str(file)}),
    }[client]


def scripted_folder(path):
    """Random weights under a real tokenizer, so that prompts have their real length."""
    folder = chat_folder("qwen3", path, vocab_size=49152, max_position_embeddings=CONTEXT)
    shutil.copy(smollm_folder() / "tokenizer.json", folder)
    return folder


def follow(model, call):
    """Requests with tools get the call and then an answer; others, such as for a title, get a word."""
    script, prepare = Scripted(model), model.prepare

    def choose(query):
        results = [turn.text for turn in query.turns if turn.role == "tool"]
        answer = f"It says {SECRET}." if any(SECRET in text for text in results) else f"Failed: {results}"
        said = answer if results else f"<think>\nI should look.\n</think>\n\n{spelled('qwen3', call)}"
        script.lines[:] = [said if query.tools else "{}" if query.schema else "Title"]
        return prepare(query)

    model.prepare = choose


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", type=Path)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--only", default=",".join(CLIENTS))
    arguments = parser.parse_args()
    for name in arguments.only.split(","):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            home, project = Path(scratch, "home"), Path(scratch, "project")
            home.mkdir()
            project.mkdir()
            (project / "note.txt").write_text(f"{SECRET}\n")
            source = arguments.model or scripted_folder(Path(scratch, "model"))
            with chat_model(source, context=CONTEXT, temperature=0) as model, served_here(model) as http:
                if not arguments.model:
                    follow(model, reading(name, project / "note.txt"))
                question = "What is the capital of France?" if arguments.model else "What does note.txt say?"
                flags, variables = CLIENTS[name](str(http.base_url), home, question)
                done = subprocess.run(
                    [arguments.programs.absolute() / name, *flags],
                    cwd=project,
                    env={"PATH": os.defpath, "HOME": str(home), "PWD": str(project), **variables},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                )
                print(f"== {name}: exit status {done.returncode}\n{done.stderr[-1500:]}{done.stdout[-1500:]}")
                counted = (
                    "forerun_requests_total",
                    "forerun_prompt_tokens_total",
                    "forerun_cached_tokens_total",
                )
                print(
                    *(line for line in http.get("/metrics").text.splitlines() if line.startswith(counted)),
                    sep="\n",
                )


if __name__ == "__main__":
    main()
