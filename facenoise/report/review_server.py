"""The web server of `facenoise review`. review.js is its client."""

import secrets
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from flask import Blueprint, Flask, Response, abort, request

from facenoise.alignment.aligned_photos import AlignedPhotos, source_of
from facenoise.auditing.verdicts import NOBODY
from facenoise.cleaning.decisions import Decision
from facenoise.cleaning.reviewing import Review
from facenoise.data.images import TEXT, Images
from facenoise.errors import UserError, describe
from facenoise.report.audit_views import ACCEPTED_SHOWN, SUSPECTS_SHOWN, AuditViews, searchable
from facenoise.report.html import fill_page, name_of_set
from facenoise.report.review_state import ReviewState
from facenoise.report.thumbnails import shrunk_photo, thumbnail

LOOPBACK = "127.0.0.1"
_MOST_CARDS = 1000  # The most images that one response describes.
_MOST_REQUEST_BYTES = 1 << 22
_NAMES_AT_ONCE = 1 << 16
_PHOTO_SIDE = 900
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
        self.views.faces = review.outcome.faces
        self.shown = ReviewState(review, self.views)
        self.paths = np.concatenate(list(_searchable_paths(review.crops.images)))
        self.lock = threading.Lock()  # The lock guards the decisions.
        self.values = self.views.page_values(review.source, review.folder)
        self.values |= {
            "name": f"Review of {name_of_set(review.source)}",
            "summary": review.audit.summary() | review.stamp,
        }

    def blueprint(self) -> Blueprint:
        routes = Blueprint("review", __name__)
        routes.get("/")(self.page)
        routes.get("/face/<int:i>")(self.face)
        reading = (self.photo, self.sections, self.images, self.copies)
        for answer in (*reading, self.state, self.undecided, self.decide, self.undo):
            routes.post(f"/{answer.__name__}")(answer)
        return routes

    def page(self) -> bytes:
        with self.lock:
            state = self.shown.describe([], [], [])
        return fill_page("review", state=state, **self.values).encode(errors="backslashreplace")

    def face(self, i: int) -> Response:
        """Return an image as a JPEG. An image that has changed since the audit is withheld."""
        is_there = i < len(self.review.data) and self.review.is_as_audited(i)
        jpeg = thumbnail(self.review.crops.images.previews(np.array([i]))[0]) if is_there else b""
        return Response(jpeg, mimetype="image/jpeg") if jpeg else abort(404)

    def photo(self) -> _Json:
        """Return the whole photo behind a crop, with the box of each face in shares of its width and height."""
        i = _asked()["id"]
        review = self.review
        crops = review.crops.images
        is_photo = isinstance(crops, AlignedPhotos) and i in crops.aligned and review.is_as_audited(i)
        photo = shrunk_photo(source_of(review.data.images, i), _PHOTO_SIDE) if is_photo else None
        if photo is None:
            return {"url": None}
        faces = review.outcome.faces
        if faces is None:
            return {"url": photo.url(), "faces": None}
        boxes = faces.boxes[faces.of(i)] / np.tile(photo.original_size, 2)
        if len(boxes) and not boxes.any():  # The image was a crop already.
            return {"url": None}
        return {"url": photo.url(), "faces": boxes.tolist(), "chosen": int(faces.chosen[i])}

    def sections(self) -> list[Any]:
        """Return the cards of some accepted faces and of the first suspects, for each of the requested `labels`."""
        views = self.views

        def section(label: int) -> tuple[np.ndarray, np.ndarray]:
            if label >= len(self.review.audit.classes):
                return np.flatnonzero(self.review.outcome.placed == label)[:ACCEPTED_SHOWN], np.empty(0, np.int64)
            return views.accepted(label), views.suspects(label)[:SUSPECTS_SHOWN]

        return [list(map(views.cards, section(label))) for label in _asked()["labels"][:_MOST_CARDS]]

    def images(self) -> _Json:
        """Return one page of an identity's images, of one of the lists, or of the images whose path has `text`."""
        asked = _asked()
        if asked["list"] == "identity":
            ids = self._images_of(asked["label"])
        elif asked["list"] == "search":
            ids = np.flatnonzero(np.strings.find(self.paths, searchable(asked["text"])) >= 0)
        else:
            ids = self.views.lists[asked["list"]]
            ids = ids[self._matches(ids, asked)]
        return {"total": len(ids), "items": self.views.cards(_page_of(ids, asked))}

    def copies(self) -> _Json:
        """Return one page of the near-duplicates, each with its original."""
        asked = _asked()
        pairs = self.views.copies[self._matches(self.views.copies, asked).any(1)]
        return {"total": len(pairs), "items": [self.views.cards(pair) for pair in _page_of(pairs, asked)]}

    def state(self) -> _Json:
        """Return what `pack` would do to the whole set, and to the images, identities and pairs on the page."""
        with self.lock:
            return self._state()

    def undecided(self) -> _Json:
        """Return the `queue` and the `place` of the next item that needs a decision."""
        asked = _asked()
        with self.lock:
            return self.shown.next_undecided(asked["queue"], asked["after"])

    def decide(self) -> _Json:
        step = [_decision(*fields) for fields in _asked()["step"]]
        with self.lock:
            before = self.review.outcome
            self.review.decide(step)
            if self.review.outcome is before:  # It was a double click, so the message of the first click stays.
                return self._state()
            return self._state() | {"message": self.shown.announce(step, before)}

    def undo(self) -> _Json:
        _asked()
        with self.lock:
            message = self.shown.announce_undo()
            self.review.undo()
            return self._state() | {"message": message}

    def _state(self) -> _Json:
        self.views.faces = self.review.outcome.faces
        asked = _asked()
        return self.shown.describe(*(asked.get(key, []) for key in ("ids", "labels", "pairs")))

    def _images_of(self, label: int) -> np.ndarray:
        """Return an identity's suspects, the images that come into it, and its accepted images, least typical first."""
        outcome = self.review.outcome
        is_audited = label < len(self.review.audit.classes)
        suspects = self.views.suspects(label) if is_audited else np.empty(0, np.int64)
        members = self.views.members(label) if is_audited else suspects
        sources = np.union1d(np.flatnonzero(outcome.person == label), [label])
        incoming = np.setdiff1d(np.flatnonzero(np.isin(outcome.placed, sources)), members)
        return np.concatenate([suspects, incoming, members[: len(members) - len(suspects)][::-1]])

    def _matches(self, ids: np.ndarray, asked: _Json) -> np.ndarray:
        """Return whether each image's path contains `text`, or its label is one of the requested `labels`."""
        if not asked["text"]:
            return np.ones(ids.shape, bool)
        has_text = np.strings.find(self.paths[ids], searchable(asked["text"])) >= 0
        return has_text | np.isin(self.review.audit.given[ids], asked["labels"])


def _decision(kind: str, subject: int, action: str, other: int | None = None, name: str = "") -> Decision:
    return Decision(str(kind), int(subject), str(action), NOBODY if other is None else int(other), str(name))


def _asked() -> _Json:
    """Return the request's JSON. Requiring that content type keeps out forms on other sites, which cannot send it."""
    return dict(request.get_json())


def _page_of(items: np.ndarray, asked: _Json) -> np.ndarray:
    return items[asked["start"] :][: min(asked["count"], _MOST_CARDS)]


def _searchable_paths(images: Images) -> Iterator[np.ndarray]:
    for start in range(0, len(images), _NAMES_AT_ONCE):
        names = images.source_names(np.arange(start, min(start + _NAMES_AT_ONCE, len(images))))
        # Converting the names as one text is much faster. A name cannot contain NUL.
        yield np.array(searchable("\0".join(names)).split("\0"), TEXT)
