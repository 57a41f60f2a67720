"""The web server of `facenoise review`. review.js is its client."""

import secrets
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from flask import Blueprint, Flask, Response, abort, request

from facenoise.auditing.verdicts import NOBODY
from facenoise.cleaning.decisions import Decision
from facenoise.cleaning.reviewing import Review
from facenoise.data.formats.text import folded
from facenoise.data.images import TEXT, Images
from facenoise.errors import UserError, describe
from facenoise.report.audit_views import SUSPECTS_SHOWN, AuditViews
from facenoise.report.html import fill_page, name_of_set
from facenoise.report.thumbnails import thumbnail

LOOPBACK = "127.0.0.1"
_MOST_CARDS = 1000  # The most images that one response describes.
_MOST_REQUEST_BYTES = 1 << 22
_NAMES_AT_ONCE = 1 << 16
_HEADERS = {
    "Referrer-Policy": "no-referrer",  # The page's address contains the secret token.
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cross-Origin-Resource-Policy": "same-origin",
}

_Json = dict[str, Any]


def make_app(review: Review, token: str) -> Flask:
    """Return the application. It answers only below /TOKEN/, and only to its own page on this machine."""
    app = Flask(__name__, static_folder=None)
    # This blocks DNS rebinding: a site that points its name at this machine still sends its own name as the host.
    app.config.update(TRUSTED_HOSTS=[LOOPBACK, "localhost"], MAX_CONTENT_LENGTH=_MOST_REQUEST_BYTES)

    @app.before_request
    def admit() -> None:
        has_token = secrets.compare_digest(request.path.split("/")[1].encode(), token.encode())
        if not has_token or request.origin not in (None, f"http://{request.host}"):
            abort(403, "Open the address that `facenoise review` printed.")

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    app.register_error_handler(UserError, lambda error: ({"error": describe(error)}, 400))
    app.register_error_handler(OSError, lambda error: ({"error": describe(error)}, 500))
    for mistake in (KeyError, TypeError, ValueError, IndexError, OverflowError):
        app.register_error_handler(mistake, lambda error: ({"error": f"A request was not understood: {error!r}"}, 400))
    app.register_blueprint(_Routes(review).blueprint(), url_prefix=f"/{token}")
    return app


class _Routes:
    """Has one method for each URL. An image is requested by its id, so no request can name a file."""

    def __init__(self, review: Review) -> None:
        self.review = review
        self.views = AuditViews(review.audit, review.crops)
        self.paths = np.concatenate(list(_folded_paths(review.crops.images)))
        self.lock = threading.Lock()  # The lock guards the decisions.
        summary = review.audit.summary() | review.stamp
        name = f"Review of {name_of_set(review.source)}"
        self.html = fill_page("review", name=name, summary=summary, index=self.views.index())

    def blueprint(self) -> Blueprint:
        routes = Blueprint("review", __name__)
        routes.get("/")(self.page)
        routes.get("/face/<int:i>")(self.face)
        for answer in (self.sections, self.images, self.copies, self.state, self.decide, self.undo):
            routes.post(f"/{answer.__name__}")(answer)
        return routes

    def page(self) -> bytes:
        return self.html.encode(errors="backslashreplace")

    def face(self, i: int) -> Response:
        """Return an image as a JPEG. An image that has changed since the audit is withheld."""
        is_there = i < len(self.review.data) and self.review.is_as_audited(i)
        jpeg = thumbnail(self.review.crops.images.previews(np.array([i]))[0]) if is_there else b""
        return Response(jpeg, mimetype="image/jpeg") if jpeg else abort(404)

    def sections(self) -> list[Any]:
        """Return the cards of some accepted faces and of the first suspects, for each of the requested `labels`."""
        views = self.views
        labels = _asked()["labels"][:_MOST_CARDS]
        return [[views.cards(views.accepted(i)), views.cards(views.suspects(i)[:SUSPECTS_SHOWN])] for i in labels]

    def images(self) -> _Json:
        """Return one page of an identity's images, of the borderline images, or of the images whose path has `text`."""
        asked = _asked()
        if asked["list"] == "identity":
            suspects = self.views.suspects(asked["label"])
            members = self.views.members(asked["label"])
            ids = np.concatenate([suspects, members[: len(members) - len(suspects)][::-1]])
        elif asked["list"] == "borderline":
            ids = self.views.borderline[self._matches(self.views.borderline, asked)]
        else:
            ids = np.flatnonzero(np.strings.find(self.paths, folded(asked["text"])) >= 0)
        return {"total": len(ids), "items": self.views.cards(_page_of(ids, asked))}

    def copies(self) -> _Json:
        """Return one page of the near-duplicates, each with its original."""
        asked = _asked()
        pairs = self.views.copies[self._matches(self.views.copies, asked).any(1)]
        return {"total": len(pairs), "items": [self.views.cards(pair) for pair in _page_of(pairs, asked)]}

    def decide(self) -> _Json:
        step = [
            Decision(str(kind), int(subject), str(action), NOBODY if other is None else int(other))
            for kind, subject, action, other in _asked()["step"]
        ]
        with self.lock:
            self.review.decide(step)
        return self.state()

    def undo(self) -> _Json:
        _asked()
        with self.lock:
            self.review.undo()
        return self.state()

    def state(self) -> _Json:
        """Return what `pack` would do to the whole set, and to the images `ids` and identities `labels` on the page."""
        ids = _asked().get("ids", [])
        labels = _asked().get("labels", [])
        review = self.review
        with self.lock:
            edits = review.edits
            changes = review.changes
            steps = list(review.decisions.steps)

        def name_of(label: int) -> str | None:
            return None if label == NOBODY else str(edits.classes[label])

        decided_pairs = {(d.subject, d.other) for step in steps for d in step if d.kind == "identity"}
        return {
            "images": {i: {"to": name_of(changes.labels[i]), "byHand": bool(edits.samples.by_hand[i])} for i in ids},
            "identities": {i: {"to": name_of(edits.person[i]), "dropped": bool(edits.dropped[i])} for i in labels},
            "decidedPairs": [pair for pair in decided_pairs if pair[0] in labels],
            "steps": len(steps),
            "counts": changes.counts(),
            "command": review.pack_command(),
        }

    def _matches(self, ids: np.ndarray, asked: _Json) -> np.ndarray:
        """Return whether each image's path contains `text`, or its label is one of the requested `labels`."""
        if not asked["text"]:
            return np.ones(ids.shape, bool)
        has_text = np.strings.find(self.paths[ids], folded(asked["text"])) >= 0
        return has_text | np.isin(self.review.audit.given[ids], asked["labels"])


def _asked() -> _Json:
    """Return the request's JSON. Requiring that content type keeps out forms on other sites, which cannot send it."""
    return dict(request.get_json())


def _page_of(items: np.ndarray, asked: _Json) -> np.ndarray:
    return items[asked["start"] :][: min(asked["count"], _MOST_CARDS)]


def _folded_paths(images: Images) -> Iterator[np.ndarray]:
    for start in range(0, len(images), _NAMES_AT_ONCE):
        names = images.source_names(np.arange(start, min(start + _NAMES_AT_ONCE, len(images))))
        # Folding the names as one text is much faster. A name cannot contain NUL, and bytes that are not UTF-8 are
        # replaced.
        text = folded("\0".join(names)).encode(errors="replace").decode()
        yield np.array(text.split("\0"), TEXT)
