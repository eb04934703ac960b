"""Replays the trace of tests/faults/files.c into what a disk might hold after a power cut.

A file's bytes are durable once the file is synced, and a name once its directory is. Of the rest, each change
is kept or dropped by itself, and a write may be torn at any sector or come back as noise.
"""

import os

SECTOR = 512


class Node:
    def __init__(self, durable):
        self.durable, self.pending = durable, []  # a dict for a directory, else bytes


def read_trace(path):
    """Each call as (its words, its bytes, the trace's size after it)."""
    with open(path, "rb") as file:
        while words := file.readline().decode().split():
            data = file.read(int(words[3])) if words[0] == "write" else b""
            yield words, data, file.tell()


class Disk:
    def __init__(self, root_inode):
        self.root = Node({})
        self.nodes = {str(root_inode): self.root}

    def apply(self, words, data):
        call, inode, *rest = words
        node = self.nodes.get(inode)
        if node is None:
            return  # outside the state directory
        if call == "sync":
            node.durable, node.pending = self.settle(node, "keep", None), []
        elif call in ("create", "mkdir"):
            if rest[0] not in self.settle(node, "keep", None):
                self.nodes[rest[1]] = Node({} if call == "mkdir" else b"")
                node.pending.append({rest[0]: self.nodes[rest[1]]})
        elif call == "link":
            node.pending.append({rest[0]: self.nodes[rest[1]]})
        elif call == "rename":
            node.pending.append({rest[0]: None, rest[1]: self.settle(node, "keep", None)[rest[0]]})
        elif call == "unlink":
            node.pending.append({rest[0]: None})
        else:
            node.pending.append((int(rest[0]), data))  # an allocation is a write of nothing at the end

    def settle(self, node, fate, chance):
        kept = [
            change for change in node.pending if fate == "keep" or (fate == "tear" and chance.random() < 0.6)
        ]
        if isinstance(node.durable, dict):
            names = dict(node.durable)
            for change in kept:
                names.update(change)
            return {name: child for name, child in names.items() if child}
        content = bytearray(node.durable)
        for offset, data in kept:
            content.extend(bytes(max(0, offset + len(data) - len(content))))
            for at in range(0, len(data), SECTOR):
                sector = data[at : at + SECTOR]
                if fate == "tear" and chance.random() < 0.1:
                    sector = chance.choice([bytes, chance.randbytes])(len(sector))
                content[offset + at : offset + at + len(sector)] = sector
        return bytes(content)

    def write_out(self, path, fate, chance):
        """`fate` is "keep", "drop" or "tear"."""
        made = {}

        def write(node, at):
            if node in made and not isinstance(node.durable, dict):
                return os.link(made[node], at)
            made[node], content = at, self.settle(node, fate, chance)
            if not isinstance(content, dict):
                return at.write_bytes(content)
            at.mkdir()
            for name, child in content.items():
                write(child, at / name)

        write(self.root, path)
