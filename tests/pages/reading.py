"""Reads a page as its user does, for the tests that need no browser."""

import re
from html import unescape
from html.parser import HTMLParser

NOT_FOR_PAGES = r"(?<!\w)--[a-z]|/v1/|TUNERY_|Input should|Value error|budget_s|max_error|_ms\b"


def text_of(answer):
    page = re.sub(r"<(style|head)>.*</\1>", "", answer.text, flags=re.DOTALL)
    return " ".join(unescape(re.sub(r"<.*?>", " ", page)).split())


def links_of(answer):
    found = re.findall(r'<a [^>]*href="([^"]*)"[^>]*>(.*?)</a>', answer.text)
    return {unescape(re.sub("<.*?>", "", label)): unescape(url) for url, label in found}


def errors_of(answer):
    """By field. Each must be tied to its control."""
    errors = dict(re.findall(r'id="(\w+)-error" class="error" role="alert">(.*?)</p>', answer.text))
    for field in errors.keys() - {"carried"}:
        assert re.search(rf'describedby="{field}-error [^"]*" aria-invalid="true"', answer.text)
    errors = {field: unescape(message) for field, message in errors.items()}
    assert not re.search(NOT_FOR_PAGES, " ".join(errors.values()))
    return errors


class JobForm(HTMLParser):
    """What a browser would send if Compile were pressed."""

    def __init__(self, answer):
        super().__init__()
        self.fields, self._select, self._open = {}, None, None
        self.action, form = re.search(
            r'action="(\S*/models/\w+/jobs)"(.*?)</form>', answer.text, re.DOTALL
        ).groups()
        self.feed(form)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        kind, name = given.get("type"), given.get("name")
        if tag == "input" and kind != "file" and (kind != "checkbox" or "checked" in given):
            self.fields[name] = given.get("value", "on")
        elif tag == "textarea":
            self.fields[name], self._open = "", name
        elif tag == "select":
            self._select = name
        elif tag == "option" and ("selected" in given or self._select not in self.fields):
            self.fields[self._select] = given.get("value", "")
            self._open = None if "value" in given else self._select

    def handle_data(self, data):
        if self._open:
            self.fields[self._open] += data

    def handle_endtag(self, tag):
        self._open = None

    def send(self, browser, **changes):
        fields = {name: text for name, text in (self.fields | changes).items() if text is not None}
        return browser.post(self.action, data=fields)
