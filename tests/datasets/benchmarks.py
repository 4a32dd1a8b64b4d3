"""Small files in the layouts of the benchmarks, written to their descriptions."""

import json

import numpy as np

from tests.datasets.folders import put

OBJECTS = {"ceiling_1": 0, "floor_1": 1, "stairs_1": 12, "wall_1": 2, "wall_2": 2}
NYU40 = {0: -1, 1: 0, 2: 1, 13: -1, 14: 12, 39: 19, 50: -1}
LEGEND = {0: (0, 0, 0), 1: (174, 199, 232), 2: (152, 223, 138), 14: (247, 182, 210), 39: (82, 84, 163)}
KITTI = {0: -1, 10: 0, 252: 0, 40: 8, 60: 8, 52: -1, 81: 18, 259: 4}
CATEGORIES = {"02691156": (0, 4), "03001627": (12, 4), "04379243": (47, 3)}  # the first part, and how many
POINTS = 300


def _text(table, form):
    return "".join(form % tuple(row) + "\n" for row in table).encode()


def _arrays(folder, **arrays):
    folder.mkdir(parents=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)


def room(area, number):
    """x y z r g b, and the labels."""
    random = np.random.default_rng([area, number])
    table = np.hstack([random.uniform(0, 0.6, (POINTS, 3)).round(3) + area, random.integers(0, 256, (POINTS, 3))])
    return table, np.repeat(list(OBJECTS.values()), POINTS // len(OBJECTS))


def s3dis(root, areas=range(1, 7), rooms=2, prepared=False):
    form = "%.3f %.3f %.3f %d %d %d"
    for area in areas:
        for number in range(1, rooms + 1):
            (table, labels), folder = room(area, number), root / f"Area_{area}/office_{number}"
            if prepared:
                coord, color = table[:, :3].astype("f4"), table[:, 3:].astype("u1")
                _arrays(folder, coord=coord, color=color, segment=labels[:, None].astype("i2"), instance=labels)
                continue
            put(folder, f"office_{number}.txt", _text(table[::-1], form))
            put(folder.parent, f"Area_{area}_alignmentAngle.txt", b"## Global alignment angle\noffice_1 90\n")
            for name, part in zip(OBJECTS, np.split(table, len(OBJECTS)), strict=True):
                put(folder, f"Annotations/{name}.txt", _text(part, form))
    return root


def scan(name):
    """The vertices, their colours and their NYU40 numbers."""
    random = np.random.default_rng(list(name.encode()))
    points = random.uniform(0, 0.6, (POINTS, 3)).astype("f4")
    return points, random.integers(0, 256, (POINTS, 3), "u1"), np.resize(list(NYU40), POINTS)


def mesh(points, colours, labels=None, label_type=("ushort", "<u2")):
    columns = [(name, "float", "<f4", points[:, at]) for at, name in enumerate("xyz")]
    columns += [(name, "uchar", "u1", colours[:, at]) for at, name in enumerate(["red", "green", "blue"])]
    columns += [("alpha", "uchar", "u1", np.full(len(points), 255))]
    columns += [] if labels is None else [("label", *label_type, labels)]
    vertices = np.rec.fromarrays([each[3] for each in columns], [(each[0], each[2]) for each in columns])
    faces = np.array([(3, (at, at + 1, at + 2)) for at in range(len(points) - 2)], [("n", "u1"), ("v", "<i4", 3)])
    header = [
        *("ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"),
        *(f"property {kind} {name}" for name, kind, *_ in columns),
        *(f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header\n"),
    ]
    return "\n".join(header).encode() + vertices.tobytes() + faces.tobytes()


def painted(codes):
    return np.array([LEGEND.get(code, (code, 9, 9)) for code in codes], "u1")


def scannet(root, lists=True, colours=True, prepared=False):
    splits = {
        "train": [f"scene000{scene}_0{number}" for scene in range(4) for number in range(2)],
        "val": ["scene0011_00", "scene0011_01"],
        "test": ["scene0707_00"],
    }
    for split, names in splits.items():
        for name in names:
            points, colour, codes = scan(name)
            if prepared:
                labels = {"segment20": np.array([NYU40[code] for code in codes]), "segment200": codes + 100}
                _arrays(root / split / name, coord=points, color=colour, **({} if split == "test" else labels))
                continue
            folder = root / ("scans_test" if split == "test" else "scans") / name
            put(folder, f"{name}.txt", b"sceneType = Office\n")
            if colours:
                put(folder, f"{name}_vh_clean_2.ply", mesh(points, colour))
            if split != "test":
                put(folder, f"{name}_vh_clean_2.labels.ply", mesh(points, painted(codes), codes))
        if lists and not prepared:
            put(root, f"scannetv2_{split}.txt", "\n".join(names).encode())
    return root


def sweep(sequence, number):
    """x y z remission, and the codes."""
    table = np.random.default_rng([sequence, number]).uniform((5, 0, -2, 0), (8, 3, -1, 1), (POINTS, 4))
    return table.astype("<f4"), np.resize(list(KITTI), POINTS).astype("<u4")


def semantickitti(root):
    for sequence in range(12):
        (table, codes), folder = sweep(sequence, 0), root / f"dataset/sequences/{sequence:02}"
        put(folder, "velodyne/000000.bin", table.tobytes())
        put(folder, "times.txt", b"0.0\n")
        if sequence < 11:
            put(folder, "labels/000000.label", (codes | np.uint32(40000 << 16)).tobytes())
    return root


def shapenet_part(root, normals=True):
    lists = {"train": [], "val": [], "test": []}
    for at, (folder, (first, count)) in enumerate(CATEGORIES.items()):
        for number, split in enumerate(["train", "train", "val", "test", *["test"] * at]):
            points = np.random.default_rng([at, number]).normal(size=(POINTS + number, 3))
            points /= np.linalg.norm(points, axis=1, keepdims=True)
            parts, name = np.arange(len(points)) % (count - number % 2), f"{at}f{number}"
            lists[split].append(f"shape_data/{folder}/{name}")
            if normals:
                table = np.column_stack([points / 2, points, parts + first])
                put(root, f"{folder}/{name}.txt", _text(table, " ".join(["%.6f"] * 7)))
            else:
                put(root, f"{folder}/points/{name}.pts", _text(points / 2, "%.6f %.6f %.6f"))
                put(root, f"{folder}/points_label/{name}.seg", _text(parts[:, None] + 1, "%d"))
    for split, entries in lists.items():
        put(root, f"train_test_split/shuffled_{split}_file_list.json", json.dumps(entries).encode())
    put(root, "synsetoffset2category.txt", b"Airplane\t02691156\nChair\t03001627\nTable\t04379243\n")
    return root


WRITERS = {"S3DIS": s3dis, "ScanNet": scannet, "SemanticKITTI": semantickitti, "ShapeNetPart": shapenet_part}
