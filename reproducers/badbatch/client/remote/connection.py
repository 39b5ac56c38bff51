"""Sends HTTP requests to a service, raises its errors, and retries while it restarts."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import httpx
import tenacity
from pydantic import BaseModel

from badbatch.client.remote.problem import Problem, error_for
from badbatch.contract.errors import BadbatchError, BadInput
from badbatch.output.progress import ProgressLine

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

MAX_RETRY_SECONDS = 600.0
FIRST_RETRY_SECONDS = 60.0  # a proxy gives the same status for an outage and for a wrong address
RETRY_SECONDS = 1.0
_TIMEOUT = httpx.Timeout(120, connect=10)
_UNAVAILABLE = (502, 503, 504)  # from a proxy in front of the service, or without its database
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CHECK_URL = "Give the address that `badbatch serve` prints, such as http://127.0.0.1:8000."
_CHECK_TOKEN = (
    "Set BADBATCH_TOKEN to the token that `badbatch serve` printed, or that you were given."
)


class _Unavailable(httpx.NetworkError):
    """Something answered, and said that the service is down."""


class Connection:
    def __init__(self, url: str, token: str) -> None:
        address = _parsed(url)
        self.url = str(address).rstrip("/")
        self._has_answered = False
        self._http = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {_checked(token)}"},
            timeout=_TIMEOUT,
            limits=httpx.Limits(max_keepalive_connections=0),  # so there is nothing to close
            trust_env=address.host not in _LOOPBACK,  # no proxy can reach this host's own ports
        )

    @contextlib.contextmanager
    def request(self, method: str, path: str, **details: Any) -> Iterator[httpx.Response]:
        """Sends a request once, and yields a successful answer with its body unread."""
        with self._http.stream(method, path, **details) as answer:
            if answer.status_code in _UNAVAILABLE:
                raise _Unavailable(f"status {answer.status_code}")
            if not answer.is_success:
                raise self._refusal(answer)
            yield answer

    def ask_once(self, model: type[Model], method: str, path: str, **details: Any) -> Model:
        """Sends a request once, and returns its JSON answer as a `model`."""
        with self.request(method, path, **details) as answer:
            try:
                parsed = model.model_validate_json(answer.read())
            except ValueError:
                raise self._unexpected_answer(answer) from None
        self._has_answered = True
        return parsed

    def ask(
        self, model: type[Model], method: str, path: str, line: ProgressLine, **details: Any
    ) -> Model:
        """Does the same, and repeats the request while the service is down."""
        return self.retry(lambda: self.ask_once(model, method, path, **details), line)

    def retry(self, attempt: Callable[[], T], line: ProgressLine) -> T:
        """Repeats `attempt` while the service is down. If nothing answers, the URL is wrong."""
        try:
            return attempt()  # outside the time limit, since an upload may fail after an hour
        except httpx.RequestError as error:
            if not (self._has_answered or isinstance(error, _Unavailable)):
                raise self._unreachable(error) from None
        patience = MAX_RETRY_SECONDS if self._has_answered else FIRST_RETRY_SECONDS
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(httpx.RequestError),
            stop=tenacity.stop_after_delay(patience),
            wait=tenacity.wait_fixed(RETRY_SECONDS),
            before=lambda _: line.say("waiting for the service to come back"),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except httpx.RequestError as error:
            if not self._has_answered:
                raise self._unreachable(error) from None
            message = f"{self.url} has stopped answering: {_reason(error)}."
            remedy = "It keeps its jobs. When it is back, find yours on its web page."
            raise BadbatchError("server_lost", message, remedy) from None

    def _unreachable(self, error: httpx.RequestError) -> BadInput:
        return BadInput("no_server", f"Cannot reach {self.url}: {_reason(error)}.", _CHECK_URL)

    def _refusal(self, answer: httpx.Response) -> BadbatchError:
        answer.read()
        try:
            problem = Problem.model_validate(answer.json()["error"])
        except (ValueError, LookupError, TypeError):
            return self._unexpected_answer(answer)
        if problem.code == "unauthorized":
            return BadInput(problem.code, f"{self.url} refused the token.", _CHECK_TOKEN)
        return (
            self._unexpected_answer(answer) if problem.code == "not_found" else error_for(problem)
        )

    def _unexpected_answer(self, answer: httpx.Response) -> BadInput:
        if answer.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            message = f"A proxy in front of {self.url} refused the upload as too large."
            return BadInput("too_large", message, "Have its limit raised, or shrink locally.")
        message = f"{self.url} does not answer as a badbatch service (status {answer.status_code})."
        return BadInput("no_server", message, _CHECK_URL)


def _reason(error: httpx.RequestError) -> str:
    return str(error).rstrip(".") or type(error).__name__


def _parsed(url: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL, UnicodeError):
        address = httpx.URL(url)
        if address.scheme in ("http", "https") and address.host and (address.port or 0) < 1 << 16:
            # The sign-in link holds a token, which no message may repeat.
            return address.copy_with(query=None, fragment=None, userinfo=b"")
    raise BadInput("bad_url", f"{url!r:.200} is not an http or https URL.", _CHECK_URL)


def _checked(token: str) -> str:
    if not (token := token.strip()):
        raise BadInput("no_token", "The service needs a token, and none is set.", _CHECK_TOKEN)
    if not (token.isascii() and token.isprintable()):
        raise BadInput("bad_token", "The token holds a character that no token has.", _CHECK_TOKEN)
    return token
