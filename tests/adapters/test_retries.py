"""A BlackBox asks a failing service again. The service is a server of our own, on loopback."""

import email.utils
import http.server
import json
import runpy
import ssl
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import requests
import tenacity
from scipy.special import softmax

import jaxdef
from jaxdef import BlackBox, InputError, Linf, attacks
from jaxdef.adapters.retries import may_pass
from jaxdef.cli import main

EXAMPLE = Path(__file__).parents[2] / "docs/examples/http_service.py"
GENERATOR = np.random.default_rng(0)
IMAGES, WEIGHTS = GENERATOR.random((6, 4, 4, 1), np.float32), GENERATOR.normal(size=(16, 10))


def probabilities(images):
    return softmax((np.reshape(images, (-1, 16)) - 0.5) @ WEIGHTS, 1)


LABELS = probabilities(IMAGES).argmax(1)


class Handler(http.server.BaseHTTPRequestHandler):
    """`server.fault()` gives None to answer, "drop", "cut", or a status with a `Retry-After`."""

    def do_POST(self):
        images = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["instances"]
        fault = self.server.fault()
        if fault == "drop":
            return
        status, retry_after = fault if isinstance(fault, tuple) else (200, None)
        body = json.dumps({"predictions": probabilities(images).tolist()}).encode()
        if fault is None:
            self.server.answered += [np.float32(x).tobytes() for x in images]
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.end_headers()
        self.wfile.write(body[:5] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.answered = lambda: None, []
        server.url = f"http://127.0.0.1:{server.server_port}/predict?key=secret"
        monkeypatch.setenv("MODEL_URL", server.url)
        monkeypatch.setenv("MODEL_VERSION", "1")
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The waits that were asked for, none of which takes any time."""
    waits, real = [], tenacity.Retrying
    monkeypatch.setattr(tenacity, "Retrying", lambda **options: real(waits.append, **options))
    return waits


def in_turn(*faults):
    remaining = iter(faults)
    return lambda: next(remaining, None)


def example():
    return runpy.run_path(str(EXAMPLE))["build"]()


def client(name, url):
    if name == "requests":
        return example()

    def ask(images):
        body = json.dumps({"instances": images.tolist()}).encode()
        if name == "urllib":
            with urllib.request.build_opener().open(url, body) as reply:
                return json.load(reply)["predictions"]
        return httpx.post(url, content=body).raise_for_status().json()["predictions"]

    httpx = name == "urllib" or pytest.importorskip(name)
    return BlackBox(ask, 10, "probabilities")


@pytest.mark.parametrize("name", ["requests", "urllib", "httpx", "httpx2"])
def test_passing_failures_are_retried_with_backoff_and_a_401_is_not(server, waits, name):
    box = client(name, server.url)
    server.fault = in_turn((503, None), "drop", (429, "7"), "cut", (500, "soon"))
    assert (jaxdef.predict(box, IMAGES).label == LABELS).all()
    assert waits == [0.25, 0.5, 7, 2, 4] and len(server.answered) == len(IMAGES)
    server.fault = in_turn((401, None))
    with pytest.raises(Exception, match="401"):
        jaxdef.predict(box, IMAGES)
    assert len(waits) == 5


def test_retry_after_may_be_a_date_and_a_very_long_one_ends_the_run(server, waits):
    server.fault = in_turn((429, email.utils.formatdate(time.time() + 500)), (429, "86400"))
    with pytest.raises(InputError, match=r"2 times in a row \(HTTP 429\), .* wait of 86,400 s"):
        jaxdef.predict(example(), IMAGES)
    (wait,) = waits
    assert 100 < wait <= 500


def raised_from(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (TimeoutError(), True),
        (requests.ReadTimeout(), True),
        (urllib.error.URLError(ConnectionRefusedError()), True),
        (raised_from(RuntimeError("my own words"), requests.ConnectTimeout()), True),
        (KeyError("predictions"), False),
        (FileNotFoundError(2, "no weights"), False),
        (requests.exceptions.MissingSchema(), False),
        (requests.exceptions.SSLError(ssl.SSLError("[SSL: CERTIFICATE_VERIFY_FAILED]")), False),
        (raised_from(KeyboardInterrupt(), TimeoutError()), False),
    ],
)
def test_only_failures_that_may_pass_are_retried(error, passes):
    assert may_pass(error) == passes


def test_a_retry_gets_the_same_images_and_giving_up_says_why_nothing_was_kept(waits):
    seen = []

    def careless(images):
        seen.append(images.max())
        images *= 255
        raise TimeoutError

    with pytest.raises(ConnectionError, match=r"3 times in a row \(TimeoutError\).* no version"):
        jaxdef.predict(BlackBox(careless, 10, retries=2), IMAGES)
    assert seen == [IMAGES.max()] * 3 and waits == [0.25, 0.5]


def test_a_key_in_the_address_is_left_out_of_the_log_and_the_error(caplog):
    def refused(images):
        raise requests.ConnectionError("Max retries exceeded with url: /p?key=secret (refused)")

    with pytest.raises(ConnectionError, match=r"url: /p \(refused\)"):
        jaxdef.predict(BlackBox(refused, 10, retries=1), IMAGES)
    assert "asking again" in caplog.text and "secret" not in caplog.text


def test_failures_change_no_result_and_no_count_of_queries(server, waits):
    arguments = attacks.Square(queries=12), example(), IMAGES, LABELS, Linf(0.05)
    calm, asked = jaxdef.run(*arguments), server.answered
    server.fault, server.answered = in_turn(*[(503, None), None] * 100), []
    flaky = jaxdef.run(*arguments)
    assert len(waits) > 12 and server.answered == asked
    np.testing.assert_equal((flaky.queries, flaky.x_adv), (calm.queries, calm.x_adv))


@pytest.mark.parametrize("attack", ["square", pytest.param("auto", marks=pytest.mark.slow)])
def test_the_same_command_resumes_and_repeats_no_step_of_the_attack(server, tmp_path, attack):
    np.savez(tmp_path / "data.npz", x_test=IMAGES, y_test=LABELS)

    def command(out):
        server.answered = []
        flags = f"--attacks {attack} --queries 60 --norm linf --eps 0.02 --allow late-breaks"
        paths = "--data", tmp_path / "data.npz", "--out", tmp_path / out
        main(["evaluate", "--model", f"{EXAMPLE}:build", *flags.split(), *map(str, paths)])
        return dict(np.load(tmp_path / out / f"adversarial/{attack}.npz"))

    expected, whole = command("unbroken"), server.answered
    server.fault = lambda: (503, None) if len(server.answered) > 0.75 * len(whole) else None
    with pytest.raises(SystemExit, match=r"9 times in a row \(HTTP 503\).* repeat the") as stopped:
        command("broken")
    assert "secret" not in str(stopped.value)
    server.fault, before = lambda: None, server.answered
    np.testing.assert_equal(command("broken"), expected)
    # Only the clean images, and the examples of the passes that had ended, are asked about again.
    clean = {x.tobytes() for x in IMAGES}
    first, second, once = (sum(x not in clean for x in y) for y in (before, server.answered, whole))
    assert first > 100 and first + second - once <= (0 if attack == "square" else 4 * len(IMAGES))
