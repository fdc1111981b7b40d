"""Writes the format fixtures of a release: write_fixtures.py BINARY AZURITE_SCRIPT OUTPUT_DIRECTORY.

BINARY is the released `outlast`. Each process is killed while it has work in progress.
"""

import base64
import hashlib
import hmac
import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ACCOUNT = "devstoreaccount1"
ACCOUNT_KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="
BLOB_PORT, QUEUE_PORT, SERVE_PORT = 17100, 17101, 17102
BASE_URL = f"http://127.0.0.1:{SERVE_PORT}/api"
CLIENT_KEY = "client-key-of-the-fixtures"


class ModelService(BaseHTTPRequestHandler):
    """The deployment's name selects the failure; a prompt with "hang" gets no response."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        model, prompt = request["model"], request["messages"][0]["content"]
        if "hang" in prompt:
            time.sleep(3600)
        errors = {"down": (503, "ServiceUnavailable"), "denied": (401, "401"), "full": (429, "NoCapacity")}
        if model in errors:
            status, code = errors[model]
            body = json.dumps({"error": {"code": code, "message": "simulated"}})
        else:
            usage = {"prompt_tokens": 3, "completion_tokens": 2, "completion_tokens_details": {"reasoning_tokens": 1}}
            deltas = [({"role": "assistant", "content": "Hello, "}, None), ({"content": "fixture"}, "stop")]
            chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": end}]} for delta, end in deltas]
            events = [json.dumps({"id": "c1", "model": model, **chunk}) for chunk in [*chunks, {"choices": [], "usage": usage}]]
            status, body = 200, "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
        self.send_response(status)
        headers = {"apim-request-id": "request-1", "x-ms-region": "East US", "content-length": len(body)}
        for name, value in {**headers, **({"retry-after": 50} if status == 429 else {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def build_request(model, prompt, **fields):
    return {"model": model, "messages": [{"role": "user", "content": prompt}], **fields}


def post_request(path, request, headers=None):
    headers = {"content-type": "application/json", "api-key": CLIENT_KEY, **(headers or {})}
    urllib.request.urlopen(urllib.request.Request(BASE_URL + path, json.dumps(request).encode(), headers)).read()


def start_server(binary, directory, arguments, settings):
    command = [binary, "serve", "--port", str(SERVE_PORT), *arguments]
    process = subprocess.Popen(command, cwd=directory, env=settings, stdout=subprocess.DEVNULL)
    time.sleep(3)
    return process


def submit_jobs():
    wait = {"prefer": "wait=20"}
    post_request("/chat", build_request("healthy", "keyed"), {**wait, "idempotency-key": "order-17"})
    post_request("/chat", build_request("healthy", "streamed", stream=True), wait)
    post_request("/openai/v1/chat/completions", build_request("healthy", "sdk"))
    post_request("/chat", build_request("denied", "failed"), wait)
    post_request("/chat", build_request("full", "throttled"), {"outlast-class": "bulk"})
    post_request("/chat", build_request("healthy", "hang" + " " * 20_000))
    for index in range(3):
        post_request("/chat", build_request("down", f"outage {index}"))
    time.sleep(6)


def list_blobs():
    date, version = formatdate(usegmt=True), "2025-01-05"
    query = {"comp": "list", "include": "metadata", "restype": "container"}
    lines = ["GET", *[""] * 11, f"x-ms-date:{date}", f"x-ms-version:{version}", f"/{ACCOUNT}/{ACCOUNT}/outlast"]
    message = "\n".join(lines + [f"{name}:{value}" for name, value in query.items()])
    signature = base64.b64encode(hmac.digest(base64.b64decode(ACCOUNT_KEY), message.encode(), hashlib.sha256))
    headers = {"x-ms-date": date, "x-ms-version": version, "authorization": f"SharedKey {ACCOUNT}:{signature.decode()}"}
    url = f"http://127.0.0.1:{BLOB_PORT}/{ACCOUNT}/outlast?" + "&".join(map("=".join, query.items()))
    return urllib.request.urlopen(urllib.request.Request(url, headers=headers)).read()


def write_journal(binary, directory, output_directory):
    lines = [{"custom_id": prompt, **build_request("healthy", prompt)} for prompt in ["hang", "first", "second"]]
    (directory / "requests.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    command = [binary, "submit", "requests.jsonl", "--url", BASE_URL, "--key", CLIENT_KEY, "-o", "results.jsonl"]
    process = subprocess.Popen(command, cwd=directory, env={})
    time.sleep(4)
    process.kill()
    for name in ["requests.jsonl", "results.jsonl.journal"]:
        shutil.copy(directory / name, output_directory)


def write_fixtures(binary, azurite_script, output_directory):
    service = ThreadingHTTPServer(("127.0.0.1", 0), ModelService)
    threading.Thread(target=service.serve_forever, daemon=True).start()
    settings = {"OUTLAST__CLIENTS__SHOP__KEY": CLIENT_KEY}
    for name in ["healthy", "down", "denied", "full"]:
        fields = {"ENDPOINT": f"http://127.0.0.1:{service.server_port}", "API_KEY": "key", "DEPLOYMENT": name}
        settings |= {f"OUTLAST__DEPLOYMENTS__{name.upper()}__{field}": value for field, value in fields.items()}

    directory = Path(tempfile.mkdtemp())
    server = start_server(binary, directory, ["--data", "data"], settings)
    submit_jobs()
    write_journal(binary, directory, output_directory)
    server.kill()
    server.wait()
    # A start-up sweeps, which writes `state/sweep`.
    server = start_server(binary, directory, ["--data", "data"], settings)
    server.kill()
    server.wait()
    database = sqlite3.connect(directory / "data/outlast.db")
    database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    database.close()
    shutil.copy(directory / "data/outlast.db", output_directory)

    options = f"--blobPort {BLOB_PORT} --queuePort {QUEUE_PORT} --tablePort 0 --inMemoryPersistence --disableTelemetry"
    azurite = subprocess.Popen(["node", azurite_script, *options.split(), "--skipApiVersionCheck", "--silent"], cwd=directory)
    time.sleep(10)
    endpoints = f"BlobEndpoint=http://127.0.0.1:{BLOB_PORT}/{ACCOUNT};QueueEndpoint=http://127.0.0.1:{QUEUE_PORT}/{ACCOUNT}"
    settings["AzureWebJobsStorage"] = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};{endpoints}"
    server = start_server(binary, directory, ["--azure-storage"], settings)
    try:
        submit_jobs()
        (output_directory / "blob-listing.xml").write_bytes(list_blobs())
    finally:
        server.kill()
        azurite.kill()


if __name__ == "__main__":
    write_fixtures(*(Path(argument).resolve() for argument in sys.argv[1:]))
