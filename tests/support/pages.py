"""Reads an HTML report with the standard library's parser."""

import json
from html.parser import HTMLParser
from urllib.request import urlopen


class Page(HTMLParser):
    """`clips` has, by title, the caption of each still of each track."""

    def __init__(self):
        super().__init__()
        self.tags, self.text, self.clips, self._inside = [], "", {}, None

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes := dict(attributes)))
        if "download" in attributes:
            assert attributes["href"].startswith("data:")
            self.figures = json.load(urlopen(attributes["href"]))
        if tag == "figure" and self.clips:
            self._tracks.append([])
        if attributes.get("class") == "still":
            self._tracks[-1].append("")
        self._inside = tag

    def handle_endtag(self, tag):
        self._inside = None

    def handle_data(self, text):
        self.text += text
        if self._inside == "h3":
            self._tracks = self.clips[text] = []
        if self._inside == "span":
            self._tracks[-1][-1] += f" {text}"


def read_page(path):
    (page := Page()).feed(path.read_text("utf-8"))
    assert [tag for tag, _ in page.tags].count("script") == 1
    for _, attributes in page.tags:
        assert not any(name.startswith("on") for name in attributes)
        assert all(attributes.get(name, "#").startswith(("data:", "#")) for name in ("src", "href"))
    return page
