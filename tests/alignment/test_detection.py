import json
import shutil
import zipfile

import cv2
import numpy as np
import pytest
import torch
from helpers import picture, read_csv, read_landmarks, snapshot, write

import facenoise
from facenoise import UserError
from facenoise.alignment import weights as weights_module
from facenoise.alignment.aligner import Aligner, Photo
from facenoise.alignment.detector import Faces
from facenoise.alignment.locator import open_locator
from facenoise.alignment.photos import read_photo
from facenoise.alignment.retinaface import RetinaFace
from facenoise.alignment.search import find_faces
from facenoise.alignment.warp import TEMPLATE
from facenoise.alignment.weights import load_weights
from facenoise.caching import cache_folder
from facenoise.devices import tensor_float_32
from facenoise.files import sha256_of
from facenoise.weights import pretrained


def test_real_photos(unpacked, weights, tmp_path):
    photos = unpacked / "photos"
    assert facenoise.align(photos / "cfp", tmp_path / "cfp", weights=weights)["aligned"] >= 82
    assert facenoise.align(photos / "lfw", tmp_path / "lfw", weights=weights) == {"aligned": 240, "rejected": 0}
    ours = read_landmarks(tmp_path / "lfw/landmarks.csv")
    for other, limit in (("retinaface", 2.5), ("independent", 2.8)):
        theirs = read_landmarks(photos / f"lfw_landmarks_{other}.csv")
        assert np.median([np.linalg.norm(ours[name] - points, axis=1) for name, points in theirs.items()]) < limit

    facenoise.align(photos / "lfw", tmp_path / "again", landmarks=tmp_path / "lfw/landmarks.csv")
    first, second = ({p: b for p, b in snapshot(tmp_path / n).items() if p.suffix == ".jpg"} for n in ("lfw", "again"))
    assert first == second


def test_landmarks_do_not_depend_on_the_photos_size(unpacked, weights):
    detector = RetinaFace(load_weights(weights), torch.device("cpu"))
    photos = [read_photo(path) for path in sorted(unpacked.glob("photos/lfw/*/*.jpg"))[1::20]]

    def landmarks(side):
        faces = find_faces(detector, [cv2.resize(photo, (side, side)) for photo in photos])
        return (np.array([found[0].landmarks for found in faces]) + 0.5) * 250 / side

    assert np.linalg.norm(landmarks(250) - landmarks(640), axis=2).mean(1).max() < 1.5


def test_sizes_crowds_and_blanks(unpacked, weights):
    name = "Abdullah_Gul/Abdullah_Gul_0001"
    photo = read_photo(unpacked / f"photos/lfw/{name}.jpg")
    points = read_landmarks(unpacked / "photos/lfw_landmarks_retinaface.csv")[name]
    crowd = np.zeros((250, 600, 3), np.uint8)
    far = np.zeros((3000, 4000, 3), np.uint8)
    crowd[:, 175:425] = photo
    crowd[:150, :150] = cv2.resize(photo, (150, 150))
    far[2000:2150, 3000:3150] = cv2.resize(photo, (150, 150))
    cases = [
        (cv2.resize(photo, None, fx=12, fy=12), 12, 0),
        (cv2.resize(photo, None, fx=0.2, fy=0.2, interpolation=cv2.INTER_AREA), 0.2, 0),
        (photo[95:170, 90:165], 1, (-90, -95)),
        (crowd, 1, (175, 0)),
        (far, 0.6, (3000, 2000)),
    ]
    blanks = [np.full((200, 300, 3), shade, np.uint8) for shade in (0, 128, 255)]
    faces = find_faces(RetinaFace(load_weights(weights), torch.device("cpu")), [case[0] for case in cases] + blanks)
    for (face, *_), (_, scale, shift) in zip(faces, cases, strict=False):
        assert np.linalg.norm((face.landmarks - shift) / scale - points, axis=1).mean() < 6
    assert len(faces[3]) >= 2
    assert faces[5:] == [[]] * 3


class Scripted:
    def __init__(self, faces_by_side):
        self.faces_by_side = faces_by_side
        self.seen = []

    def detect(self, images, threshold):
        self.seen += [len(image) for image in images]
        rows = [np.array(self.faces_by_side.get(len(image), []), float).reshape(-1, 5) for image in images]
        return [Faces(row[:, 0], row[:, 1:], np.repeat(row[:, None, 1:3], 5, 1), sure_score=0.9) for row in rows]


def test_a_miss_is_retried_with_padding_and_mapped_back():
    detector = Scripted({210: [(0.4, 53, 66, 150, 150)]})
    ((face,),) = find_faces(detector, [np.zeros((260, 260, 3), np.uint8)])
    assert detector.seen == [260, 210]
    assert face.landmarks[0].tolist() == [26, 52]


def test_a_central_face_beats_a_larger_one_at_the_edge_and_a_doubtful_one():
    detector = Scripted({400: [(0.99, 0, 0, 120, 120), (0.95, 160, 160, 240, 240), (0.4, 50, 50, 350, 350)]})
    ((face, other),) = find_faces(detector, [np.zeros((400, 400, 3), np.uint8)])
    assert (face.landmarks[0].tolist(), other.size, detector.seen) == ([160, 160], 120, [400])


def test_the_detector_runs_without_tf32_and_the_setting_comes_back():
    backends = (torch.backends.cudnn, torch.backends.cuda.matmul)
    allowed = set()

    class Watching(Scripted):
        def detect(self, images, threshold):
            allowed.update(backend.allow_tf32 for backend in backends)
            return super().detect(images, threshold)

    with tensor_float_32(True):
        list(Aligner(Watching({})).chunks([Photo("red", picture())]))
        assert all(backend.allow_tf32 for backend in backends)
    assert allowed == {False}


@pytest.fixture
def server(tmp_path, tmp_url, monkeypatch):
    monkeypatch.setattr(weights_module, "URL", f"{tmp_url}/served.pth")
    return tmp_path / "served.pth"


def test_the_weights_are_downloaded_once(server, weights):
    write(server, weights.read_bytes())
    first = load_weights(None)
    server.unlink()
    torch.testing.assert_close(load_weights(None), first)


def test_a_wrong_or_failed_download_is_refused_and_not_kept(server):
    with pytest.raises(UserError, match="404"):
        load_weights(None)
    write(server, "other weights")
    with pytest.raises(UserError, match="invalid hash"):
        load_weights(None)
    assert not list(cache_folder().iterdir())
    with pytest.raises(UserError, match="is another RetinaFace"):
        load_weights(server)


class RedSpot(torch.nn.Module):
    """An SCRFD graph that sees a face wherever a cell of stride 32 is red."""

    def forward(self, x):
        outputs = [[], [], []]
        for stride in (8, 16, 32):
            cells = torch.nn.functional.avg_pool2d(x[:, :1] - x[:, 2:], stride).reshape(-1, 1)
            cells = torch.cat([cells, cells], 1).reshape(-1, 1)
            outputs[0].append(cells / 2 * (stride == 32))
            outputs[1].append(0 * cells + torch.ones(4))
            outputs[2].append(0 * cells + (torch.tensor(TEMPLATE).ravel() - 56) / 32)
        return tuple(tensor for kind in outputs for tensor in kind)


@pytest.mark.filterwarnings("ignore")
def test_an_insightface_pack(tmp_path):
    pytest.importorskip("insightface")
    (tmp_path / "pack").mkdir()
    torch.onnx.export(
        RedSpot().eval(),
        (torch.zeros(1, 3, 128, 160),),
        tmp_path / "pack/det.onnx",
        dynamic_shapes=({2: "height", 3: "width"},),
        external_data=False,
    )
    photo = np.zeros((200, 300, 3), np.uint8)
    photo[96:128, 160:192, 2] = 255
    write(tmp_path / "photos/a/red.png", cv2.imencode(".png", photo)[1].tobytes())
    write(tmp_path / "photos/a/blue.png", picture((0, 0, 255)))
    facenoise.align(tmp_path / "photos", tmp_path / "out", detector=tmp_path / "pack")
    expected = TEMPLATE - 56 + (160, 96)
    assert read_landmarks(tmp_path / "out/landmarks.csv")["a/red"] == pytest.approx(expected, abs=0.01)
    assert "no face" in read_csv(tmp_path / "out/rejects.csv")["a/blue.png"][0]
    with pytest.raises(UserError, match="holds no face detector"):
        facenoise.align(tmp_path / "photos", tmp_path / "other", detector=tmp_path / "photos")


@pytest.fixture
def scrfd(shared):
    pytest.importorskip("insightface")
    return shared / "models/scrfd_pack"


def test_scrfd_sees_a_clear_face_once(scrfd, unpacked, monkeypatch):
    detector = open_locator(None, scrfd).detector
    detect = detector.detect
    seen = []
    monkeypatch.setattr(detector, "detect", lambda images, threshold: seen.extend(images) or detect(images, threshold))
    photos = [read_photo(path) for path in sorted(unpacked.glob("photos/lfw/*/*.jpg"))[::12]]
    assert all(find_faces(detector, photos))
    assert len(seen) <= len(photos) + 2


def test_a_pack_is_known_by_its_content_and_may_have_an_inner_folder(scrfd, tmp_path):
    model = (scrfd / "det_2.5g.onnx").read_bytes()
    write(tmp_path / "nested/antelopev2/antelopev2/det.onnx", model)
    write(tmp_path / "other/scrfd_pack/det.onnx", model + b"\x32\x01x")  # This adds a doc string to the model.
    packs = (scrfd, tmp_path / "nested/antelopev2", tmp_path / "other/scrfd_pack")
    original, nested, other = (open_locator(None, pack).identity for pack in packs)
    assert original == nested != other


def test_a_pack_by_name_comes_through_our_own_download(scrfd, tmp_path, tmp_url, monkeypatch):
    file = scrfd / "det_2.5g.onnx"
    detector = pretrained.Pretrained(file.name, sha256_of(file))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(pretrained, "URL", tmp_url)
    monkeypatch.setitem(pretrained.PACKS, "antelopev2", pretrained.PACKS["antelopev2"]._replace(detector=detector))
    with zipfile.ZipFile(tmp_path / "antelopev2.zip", "w") as archive:
        archive.write(file, f"antelopev2/{file.name}")
    assert open_locator(None, "antelopev2").identity == open_locator(None, scrfd).identity
    with pytest.raises(UserError, match="Did you mean 'antelopev2'"):
        open_locator(None, "antelope2")


def test_each_rank_detects_on_its_own_gpu(scrfd, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    insightface = pytest.importorskip("insightface.app")
    analysis = insightface.FaceAnalysis
    asked = []

    def on_the_cpu(*arguments, providers, **options):
        asked.append(providers[0])
        return analysis(*arguments, providers=providers[1:], **options)

    monkeypatch.setattr(insightface, "FaceAnalysis", on_the_cpu)
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr("facenoise.alignment.locator.pick_device", lambda: torch.device("cuda"))
    monkeypatch.setattr("facenoise.alignment.locator.load_weights", lambda _: None)
    monkeypatch.setattr("facenoise.alignment.locator.RetinaFace", lambda _, device: asked.append(device))
    open_locator(None, scrfd)
    open_locator(None, None)
    assert (asked[0][1]["device_id"], asked[1]) == (3, torch.device("cuda", 3))


def test_work_that_names_its_pack_by_folder_resumes(scrfd, unpacked, tmp_path):
    photos = tmp_path / "photos"
    first, second = sorted((unpacked / "photos/lfw").iterdir())[:2]
    shutil.copytree(first, photos / "first")
    identity = open_locator(None, scrfd).identity
    facenoise.align(photos, tmp_path / "crops", detector=scrfd)
    counts = facenoise.import_vggface2(photos, tmp_path / "records", detector=scrfd)
    (tmp_path / "records").rename(tmp_path / "records.unfinished")
    journal = tmp_path / "crops/.align.jsonl"
    for file in (journal, tmp_path / "records.unfinished/import.json"):
        write(file, file.read_text().replace(identity, "insightface scrfd_pack"))

    assert facenoise.import_vggface2(photos, tmp_path / "records", detector=scrfd) == counts
    shutil.copytree(second, photos / "second")
    assert facenoise.align(photos, tmp_path / "crops", detector=scrfd) == {"aligned": 12, "rejected": 0}
    assert json.loads(journal.read_text().splitlines()[0])["options"]["faces"] == identity
