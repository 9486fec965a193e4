"""Data with every kind of row that an index keeps, drops or mends. Add to it, but never change it.

Each image's left half has a colour of its own, so a batch shows which files were read.
"""

import json

import numpy as np

from tests.support import encode
from tests.tars import tar_bytes
from tests.videos import timed_video

SIZES = [(40, 40), (60, 40), (40, 40), (40, 60)]
NOT_AN_IMAGE = b"not an image"


def write_all(folder):
    for write in (_tsvs, _edits, _clips, _lines, _subjects, _webdataset):
        for name, content in write():
            (path := folder / "odd_rows" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def _pixels(number, size=None):
    height, width = size or SIZES[number % 4]
    pixels = np.full((height, width, 3), 20, np.uint8)
    pixels[:, : width // 2] = 200, 30 * (number % 8), 30 * (number // 8 % 8)
    return pixels


def _image(number, size=None):
    return encode(_pixels(number, size))


def _tsv(*rows):
    """Cells are given between bars."""
    return "\n".join(row.replace("|", "\t") for row in rows)


def _tsvs():
    for shard in range(4):
        members = {f"cats/{n}.png": _image(12 * shard + n) for n in range(12)}
        members |= {"broken.png": NOT_AN_IMAGE, "tiny.png": _image(63, (8, 8))}
        yield f"tsvs/{shard}.tar", tar_bytes(members)

    def sound(shard, numbers):
        for n in numbers:
            height, width = SIZES[n % 4]
            yield f"{shard}.tar|cats/{n}.png|long {n}|{height}|{width}||short {n}"

    header = "tar|file|caption|height|width|image_bucket|short"
    first = _tsv(
        header,
        *sound(0, range(3)),
        "0.tar|cats/3.png",
        "",
        "0.tar|cats/3.png|too many cells|40|60||short|more",
        "0.tar|cats/4.png||40|40||only short",
        "0.tar|cats/5.png|  |60|40||",
        "0.tar|cats/6.png|no size||||",
        "0.tar|cats/7.png|only a bucket|||3:2|",
        "0.tar|cats/8.png|a bucket of its own|40|40|7:6|",
        "0.tar|cats/9.png|a bad bucket|60|40|wide|",
        "0.tar|cats/9.png|a bad height|tall|40||",
        "0.tar|cats/9.png|only a height|60|||",
        "0.tar|cats/10.png|a wrong size|80|40||",
        "0.tar|cats/10.png|a height of nothing|0|40||",
        "0.tar|cats/11.png|sizes as floats|40.0|60.0||",
        "0.tar|cats/11.png|no last cells|40|60",
        "0.tar|tiny.png|too small|8|8||",
        "0.tar|absent.png|no such member|40|40||",
        "0.tar|broken.png|no image|40|40||",
        "0.tar||no file|40|40||",
        "|cats/0.png|no tar|40|40||",
        *sound(0, [0, 0]),
        '0.tar| cats/1.png |"spaces" around its name|60|40||',
        "0.tar|cats\\2.png|a backslash|40|40||",
        header,
        *sound(1, [11, 10]),
    )
    yield "tsvs/first.tsv", first
    yield "tsvs/second.tsv", _tsv(header, *sound(1, range(10)), *sound(0, [1]), "")
    yield "tsvs/unweighted.tsv", _tsv(header, *sound(2, range(4)), "2.tar||no file|40|40||")
    yield "tsvs/empty.tsv", _tsv(header)
    yield "tsvs/bare.tsv", _tsv("file|tar", *(f"cats/{n}.png|3.tar" for n in range(5)))
    entries = [
        "tsv\tbucket\tcaption\tweight",
        "first.tsv\tnone\tcaption\t1",
        "unweighted.tsv\tnone\tcaption\t0",
        "empty.tsv\tnone\tcaption\t1",
        "second.tsv\tnone\tcaption:short|0.5:0.5\t0.5",
        "bare.tsv\tnone\tfolder\t2",
        "second.tsv\tnone\tshort",
    ]
    yield "tsvs/manifest.tsv", "\n".join(entries)


def _edits():
    rows = [f"0.tar|cats/{n}.png|pair {n}|cats/{n + 4}.png|recolour {n}|" for n in range(6)]
    rows[2:2] = [
        "0.tar|cats/6.png|no edit|||",
        "0.tar|cats/7.png|no edit either||an instruction alone|",
        "0.tar|cats/8.png|no instruction|cats/0.png||",
        "0.tar|cats/9.png|no such edit|absent.png|recolour|",
        "0.tar|cats/10.png|a visual|cats/2.png|recolour|cats/0.png",
    ]
    yield "tsvs/edits.tsv", _tsv("tar|file|caption|edited_file|edit_instruction|visual_file", *rows)


def _clips():
    members = {
        f"{n}.mkv": timed_video([_pixels(n, (16, 16))] * 3, [0, 0.1, 0.2], "matroska", "ffv1")
        for n in range(4)
    }
    poses = [{"transform_matrix": np.eye(4).tolist()}] * 3
    camera = {"w": 16, "h": 16, "fl_x": 9, "fl_y": 9, "frames": poses}
    yield "clips/0.tar", tar_bytes(members | {"camera.json": json.dumps(camera).encode()})
    rows = _tsv(
        "tar|file|caption|height|width|camera_file|force_caption|wind_speed|wind_angle",
        "0.tar|0.mkv|a breeze|16|16||wind|1|0",
        "0.tar|1.mkv|a gale|16|16||wind|5|90",
        "0.tar|2.mkv|too small, but the strongest|8|8||wind|9|0",
        "0.tar|2.mkv|half a force|16|16||wind|20|",
        "0.tar|2.mkv|a force that is no number|16|16||wind|strong|0",
        "0.tar|2.mkv|two conditions|16|16|camera.json|wind|30|0",
        "0.tar|2.mkv|a camera|16|16|camera.json|||",
        "0.tar|3.mkv|no such camera|16|16|absent.json|||",
        "0.tar|3.mkv|another camera|16|16|camera.json|||",
        "0.tar|0.mkv|no condition|16|16||||",
        "0.tar|1.mkv|none either|16|16||||",
    )
    yield "clips/0.tsv", rows


def _lines():
    yield from ((f"images/{n}.png", _image(n)) for n in range(32))
    yield "images/broken.png", NOT_AN_IMAGE

    def line(n, without=(), **changes):
        height, width = SIZES[n % 4]
        fields = {"image_path": f"{n}.png", "h_div_w": height / width, "text": f"short {n}"}
        fields |= {"long_caption": f"Long {n}. Two. Three. Four.", "long_caption_type": "model"}
        return json.dumps({k: v for k, v in (fields | changes).items() if k not in without})

    first = [
        *map(line, range(4)),
        "",
        '{"image_path": "4.png", "h_div',
        "   ",
        "[1, 2]",
        line(4, without=["h_div_w"]),
        line(5, without=["h_div_w"]),
        line(7, h_div_w=None),
        line(9, h_div_w=float("nan")),
        line(6, h_div_w=1.5),
        line(8, h_div_w=0),
        line(8, h_div_w=-1),
        line(9, h_div_w="1.5"),
        line(9, h_div_w="tall"),
        line(10, text="", long_caption=" "),
        line(11, without=["text", "long_caption"]),
        line(12, text=""),
        line(13, without=["long_caption"]),
        line(14, text=7, long_caption=float("nan")),
        line(15, without=["image_path"]),
        line(15, image_path=""),
        line(15, image_path="absent.png"),
        line(15, image_path="absent.png", without=["h_div_w"]),
        line(16, image_path="broken.png"),
        line(17, image_path="broken.png", without=["h_div_w"]),
        line(0),
        line(0),
        line(18, weight=0),
    ]
    yield "lines/a.jsonl", "\n".join(first)
    yield "lines/1.000_000000099.jsonl", "\r\n".join(["", *map(line, range(19, 27)), "{", ""])
    yield "lines/empty.jsonl", ""
    yield "lines/z.jsonl", "\ufeff" + "\n".join(map(line, [*range(27, 32), 1])) + "\n\n"


def _subject(number, box=(10, 10, 30, 30), size=(40, 40), **changes):
    ids = np.zeros(size, np.uint8)
    ids[box[1] + 1 : box[3], box[0] : box[2]] = 1
    annotation = json.dumps({"bboxes": [box], "cat_names": ["dog"]}).encode()
    members = {"jpg": _image(number, size), "png": encode(ids), "json": annotation}
    members |= {"txt": f"dog {number}".encode()} | changes
    return {f"{number}.{kind}": data for kind, data in members.items() if data is not None}


def _subjects():
    def detected(logit):
        entries = [
            {"label": "background"},
            {"label": "dog", "logit": logit, "box": [10, 10, 30, 30]},
        ]
        return json.dumps({"caption": "a dog", "mask": entries}).encode()

    def joined(*samples):
        return tar_bytes({name: data for sample in samples for name, data in sample.items()})

    white, no_ids = np.full((40, 40, 3), 255, np.uint8), np.zeros((40, 40), np.uint8)
    rejected = joined(
        _subject(0),
        _subject(1, jpg=encode(white)),
        _subject(2, box=(10, 10, 14, 14)),
        _subject(3, json=detected(0.9)),
        _subject(4, json=detected(0.1)),
        _subject(5, png=encode(no_ids)),
        _subject(6, json=b'{"bboxes": [], "cat_names": []}'),
        _subject(7, box=(0, 5, 30, 35), size=(40, 120), json=_two_far_boxes()),
        _subject(8, txt=b""),
        {"README.md": b"no sample"},
        _subject(9),
    )
    yield "subjects/0.tar", rejected
    broken = joined(
        _subject(10, png=None),
        _subject(11),
        _subject(12, json=b"{"),
        _subject(13, jpg=NOT_AN_IMAGE),
        _subject(14),
        _subject(15, txt=None),
        _subject(16, png=encode(no_ids[:20])),
        *map(_subject, range(17, 21)),
    )
    yield "subjects/1.tar", broken
    yield "subjects/2.tar", joined(_subject(21, jpg=encode(white)), _subject(22, json=None))
    yield "subjects/3.tar", _cut_in(joined(*map(_subject, range(23, 28))), "27.png")
    repeated = {"./" + name: data for name, data in _subject(28, txt=b"a later dog").items()}
    yield "subjects/4.tar", joined(*map(_subject, range(28, 32)), repeated)
    yield "subjects/5.tar", joined(*map(_subject, range(32, 36)))


def _two_far_boxes():
    """No square holds both, and the middle one holds neither."""
    return json.dumps(
        {"bboxes": [[0, 5, 30, 35], [90, 5, 120, 35]], "cat_names": ["dog"] * 2}
    ).encode()


def _cut_in(tar, member):
    return tar[: tar.index(member.encode()) + 520]


def _webdataset():
    def sample(n, **changes):
        members = {"png": _image(n), "txt": f"photo {n}".encode(), "json": b'{"often": 1}'}
        return {
            f"{n}.{kind}": data for kind, data in (members | changes).items() if data is not None
        }

    shards = [
        [
            *map(sample, range(4)),
            sample(4, txt=b""),
            sample(5, txt=None),
            sample(6, png=None),
            sample(7, png=NOT_AN_IMAGE),
            sample(8, json=b"{"),
            sample(9, json=b'{"often": 0}'),
            sample(10, json=b'{"often": 2}'),
            sample(11, json=None),
            sample(12, json=b'{"often": 1, "height": 80, "width": 40}'),
            sample(13, json=b'{"often": "never"}'),
            sample(14, txt=b"\xff\xfe\xfa"),
        ],
        [*map(sample, range(15, 21)), {f"./{name}": data for name, data in sample(16).items()}],
        [],
        [sample(0), *map(sample, range(21, 27))],
    ]
    for number, samples in enumerate(shards):
        tar = tar_bytes({name: data for each in samples for name, data in each.items()})
        yield f"shards/{number}.tar", _cut_in(tar, "26.png") if number == 3 else tar
