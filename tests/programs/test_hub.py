import hashlib
import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from reference.runs import answer, run

COMMIT = "c0ffee" * 6 + "abcd"


def hash_of(name, body):
    if name.endswith(".safetensors"):
        return hashlib.sha256(body).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """As the Hub answers: weights by a redirect to other storage, and a renamed repository by one to itself."""

    def do_HEAD(self):
        hub = self.server.hub
        name = self.path.split("/", 5)[5]
        hub.requests.append((self.server is hub.storage, name, self.headers["Authorization"]))
        body = hub.files.get(name, b"")
        status, headers = 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hash_of(name, body)}"'} | hub.headers
        if hub.busy_answers > 0:
            hub.busy_answers -= 1
            status, headers, body = *hub.busy_answer, b""
        elif hub.status:
            status, headers, body = hub.status, {"Retry-After": 0}, b""
        elif self.path.startswith("/old/"):
            status, headers, body = 307, {"Location": self.path.replace("/old/", "/owner/")}, b""
        elif self.path.startswith("/older/"):
            status, headers, body = 307, {"Location": url(hub.front) + self.path.replace("/older/", "/owner/")}, b""
        elif name not in hub.files:
            status = 404
        elif name.endswith(".safetensors") and self.server is not hub.storage:
            headers |= {"Location": url(hub.storage) + self.path, "X-Linked-Size": len(body)}
            headers["X-Linked-ETag"] = headers.pop("ETag")
            status, body = 302, b""
        elif self.headers["Range"] and hub.takes_ranges:
            first = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            headers["Content-Range"] = f"bytes {first}-{len(body) - 1}/{len(body)}"
            status, body = 206, body[first:]
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            body = body[::-1] if name.endswith(hub.garbles) else body
            if self.server is hub.storage:
                if hub.cuts > 0:
                    hub.cuts -= 1
                    body = body[: len(body) // 2]
                    hub.status = hub.status_after_cut
                hub.sent_bytes += len(body)
            self.wfile.write(body)

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


def url(server):
    return f"http://127.0.0.1:{server.server_port}"


class Hub:
    def __init__(self, folder):
        self.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.requests, self.status, self.cuts = [], None, 0
        self.busy_answer, self.takes_ranges, self.status_after_cut, self.sent_bytes = (
            (429, {"Retry-After": 0}),
            True,
            None,
            0,
        )
        self.headers, self.busy_answers, self.garbles = {}, 0, ()
        self.front, self.storage = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))


@pytest.fixture
def hub(small, monkeypatch):
    hub = Hub(small.model)
    for server in (hub.front, hub.storage):
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("HF_ENDPOINT", url(hub.front))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield hub
    for server in (hub.front, hub.storage):
        server.shutdown()
        server.server_close()


def plan(model):
    return run("plan", "--model", model, "--gpu", "t4", "--seq-len", 16)


def test_planning_fetches_only_the_config_and_only_once_and_a_preset_nothing(hub):
    assert plan("old/model").returncode == 0
    assert {name for _, name, _ in hub.requests} == {"config.json"}
    hub.requests.clear()
    assert plan("old/model").returncode == plan("gpt2").returncode == 0
    assert hub.requests == []


def test_download_fills_the_standard_cache_for_offline_use(hub, small, monkeypatch):
    answer("download", "owner/model")
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert answer("train", "--model", "owner/model", "--data", small.data, "--steps", 1, "--no-save")["steps"] == 1
    script = "import huggingface_hub as h, sys; print(h.hf_hub_download('owner/model', sys.argv[1]), end='')"
    shard = next(name for name in hub.files if name.endswith(".safetensors"))
    assert (
        Path(subprocess.check_output([sys.executable, "-c", script, shard], text=True)).read_bytes() == hub.files[shard]
    )
    assert hub.requests == []


def test_a_cache_that_huggingface_hub_filled_serves_offline(hub, small, monkeypatch, tmp_path):
    script = "import huggingface_hub as h, sys; [h.hf_hub_download('owner/model', name) for name in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", script, *hub.files], check=True, capture_output=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (
        answer("train", "--model", "owner/model", "--data", small.data, "--steps", 1, "--output", tmp_path / "out")[
            "steps"
        ]
        == 1
    )


def test_offline_a_missing_file_names_the_download_command(hub, small, monkeypatch):
    plan("owner/model")
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for done in (plan("owner/other"), run("train", "--model", "owner/model", "--data", small.data, "--no-save")):
        assert done.returncode == 2
        assert "`headroom download owner/" in done.stderr
    assert hub.requests == []


def test_the_token_goes_to_the_hub_and_not_to_its_storage(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    answer("download", "owner/model")
    assert {(is_storage, token) for is_storage, _, token in hub.requests} == {(False, "Bearer made-up"), (True, None)}


@pytest.mark.parametrize(
    ("status", "exit_status", "advice"),
    [(401, 2, "log in again"), (403, 2, "accept its terms"), (404, 2, "check the name"), (503, 3, "try again")],
)
def test_a_refusal_says_what_to_do_and_prints_no_secret(hub, status, exit_status, advice, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setenv("HF_ENDPOINT", url(hub.front).replace("//", "//me:made-up@"))
    hub.status = status
    done = plan("owner/model")
    assert done.returncode == exit_status
    assert advice in done.stderr
    assert "made-up" not in done.stdout + done.stderr


def test_a_busy_hub_is_tried_a_few_times(hub):
    hub.busy_answers = 8
    done = plan("owner/model")
    assert (done.returncode, "(HTTP 429); try again later" in done.stderr) == (3, True)
    assert plan("owner/model").returncode == 0
    assert hub.busy_answers == 0


def test_the_wait_in_the_hubs_rate_limit_is_kept_and_said(hub):
    hub.busy_answers, hub.busy_answer = 1, (429, {"RateLimit": '"resolvers";r=0;t=3'})
    started = time.monotonic()
    done = plan("owner/model")
    assert (done.returncode, "trying again in 3 s" in done.stderr) == (0, True)
    assert time.monotonic() - started >= 3
    hub.busy_answers, hub.busy_answer = 1, (429, {"RateLimit": '"resolvers";r=0;t=3600'})
    assert "try again in 60 min" in plan("owner/other").stderr


def weight_bytes(hub):
    return sum(len(body) for name, body in hub.files.items() if name.endswith(".safetensors"))


def assert_is_whole(hub, folder):
    assert {file.name: file.read_bytes() for file in Path(folder).iterdir()} == hub.files


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_503_and_a_cut_connection_are_survived_without_fetching_twice(takes_ranges, hub):
    hub.busy_answers, hub.busy_answer, hub.cuts, hub.takes_ranges = 1, (503, {}), 2, takes_ranges
    assert_is_whole(hub, answer("download", "owner/model")["folder"])
    assert (hub.sent_bytes == weight_bytes(hub)) == takes_ranges


@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_next_command_goes_on_from_a_partial_file(is_damaged, hub, tmp_path):
    hub.cuts, hub.status_after_cut = 1, 503
    assert run("download", "owner/model").returncode == 3
    assert not list(tmp_path.glob("hf/hub/*/snapshots/*/*.safetensors"))
    (partial,) = tmp_path.glob("hf/hub/*/blobs/*.incomplete")
    if is_damaged:
        partial.write_bytes(partial.read_bytes()[::-1])
    hub.status = None
    assert_is_whole(hub, answer("download", "owner/model")["folder"])
    assert (hub.sent_bytes == weight_bytes(hub)) != is_damaged


@pytest.mark.parametrize("garbled", [".safetensors", "config.json"])
def test_a_garbled_download_leaves_nothing_that_looks_whole(garbled, hub, tmp_path):
    hub.garbles = garbled
    done = run("download", "owner/model")
    assert (done.returncode, "hash" in done.stderr) == (3, True)
    assert not list(tmp_path.glob("hf/hub/*/snapshots/*/*.safetensors"))
    assert all(blob.read_bytes() in [b"", *hub.files.values()] for blob in tmp_path.glob("hf/hub/*/blobs/*"))
    hub.garbles = ()
    assert run("download", "owner/model").returncode == 0


def test_a_template_for_tools_is_fetched_from_its_folder(hub):
    name = "additional_chat_templates/tool_use.jinja"
    hub.files[name] = b"for tools"
    assert (Path(answer("download", "owner/model")["folder"]) / name).read_bytes() == b"for tools"


def test_an_adapter_names_its_base_by_hub_id_and_commit(hub, small, tmp_path):
    job = ["--data", small.data, "--tuning", "lora", "--steps", 1]
    snapshot = answer("download", "owner/model")["folder"]
    for output, model in (("by id", "owner/model"), ("by folder", snapshot)):
        answer("train", "--model", model, *job, "--output", tmp_path / output)
        config = json.loads((tmp_path / output / "adapter_config.json").read_text())
        assert (config["base_model_name_or_path"], config["revision"]) == ("owner/model", COMMIT)


@pytest.mark.parametrize("where", ["X-Repo-Commit", "ETag", "index"])
def test_no_name_from_the_hub_leads_outside_the_cache(where, hub, tmp_path):
    name = "../../../../outside.safetensors"
    if where == "index":
        hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": {"weight": name}}).encode()
    else:
        hub.headers = {where: name}
    assert run("download", "owner/model").returncode in {2, 3}
    assert not list(tmp_path.rglob("outside*"))


def test_older_variables_a_tilde_and_a_full_redirect_work_as_in_huggingface_hub(hub, tmp_path):
    env = {"HOME": str(tmp_path), "HUGGINGFACE_HUB_CACHE": "~/models", "HUGGING_FACE_HUB_TOKEN": "secret"}
    assert run("download", "older/model", env=env | {"TRANSFORMERS_OFFLINE": "1"}).returncode == 2
    assert not hub.requests
    assert answer("download", "older/model", env=env)["folder"].startswith(str(tmp_path / "models"))
    assert hub.requests[0][2] == "Bearer secret"
    hub.requests.clear()
    answer("download", "owner/model", env=env | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    assert {token for _, _, token in hub.requests} == {None}


def test_lost_access_is_not_cached_as_a_missing_file(hub, tmp_path):
    hub.headers = {"X-Error-Code": "RepoNotFound"}
    assert run("download", "owner/model").returncode != 0
    assert not list(tmp_path.rglob(".no_exist"))
