"""Fixtures for the built site, opened from file:// or from a server's sub-path."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from helpers.views import DESKTOP

# Content wider than a phone or an A4 page, independent of the chapters.
OVERFLOW_HTML = """
<div class="recorded"><table><thead><tr>{head}</tr></thead><tbody><tr>
<td>an-owner/a-model-with-a-long-name-8B-Instruct:bfloat16</td>{cells}
</tr></tbody></table></div>
<details><summary>summary</summary><p>collapsed <code>{command}</code></p>
<div class="highlight"><pre><code>{line}</code></pre></div></details>
<div class="formula"><math display="block"><mrow>{terms}</mrow></math></div>
""".format(
    head="".join(f"<th>head{n}</th>" for n in range(15)),
    cells="".join(f"<td>{n}.0625</td>" for n in range(100, 114)),
    command=" ".join(f"--flag{n}" for n in range(4)),
    line=", ".join(f"item{n}" for n in range(50)),
    terms="<mo>+</mo>".join(f"<mn>{n}</mn>" for n in range(7000, 7020)),
)


class SiteHandler(SimpleHTTPRequestHandler):
    """Serves files uncached, except that each path in `failures` fails once."""

    failures = {}  # by path: whether to send an empty body instead of a 503

    def do_GET(self):
        if self.path not in self.failures:
            super().do_GET()
        elif self.failures.pop(self.path):
            self.send_response(200)
            self.send_header("Content-Type", "text/javascript")
            self.end_headers()
        else:
            self.send_error(503)

    def end_headers(self):
        self.send_header("Cache-Control", "no-store")  # tests share a browser's cache
        super().end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def base_url(request, built_project):
    """The URL of the site's root directory."""
    if getattr(request, "param", "file") == "file":
        yield (built_project.root / "site").as_uri() + "/"
        return
    handler = partial(SiteHandler, directory=built_project.root)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/site/"
        server.shutdown()


@pytest.fixture
def fail_next_request():
    """A function that makes the server fail its next request for `path`."""

    def fail_next_request(path, truncate):
        SiteHandler.failures[path] = truncate

    yield fail_next_request
    SiteHandler.failures.clear()


@pytest.fixture
def page(browser, base_url):
    """A tab whose test fails on any console error or request outside the site."""
    errors = []

    def block_request(route):
        errors.append(f"outside request: {route.request.url}")
        route.abort()

    page = browser.new_page(viewport=DESKTOP)
    page.route(lambda url: not url.startswith(base_url), block_request)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda m: m.type == "error" and errors.append(m.text))
    yield page
    page.close()
    assert errors == []


@pytest.fixture(scope="module")
def page_names(built_project):
    return sorted(file.name for file in (built_project.root / "site/ja").glob("*.html"))


@pytest.fixture(params=["", "ja/"], ids=["ko", "ja"])
def edition(request):
    """An edition's directory in the site."""
    return request.param


@pytest.fixture
def overflow_page(page, base_url, edition, built_project):
    """The name of a page that is routed in this tab only and contains OVERFLOW_HTML."""
    html = built_project.read(f"site/{edition}index.html")
    html = html.replace("</article>", OVERFLOW_HTML + "</article>")
    page.route(
        base_url + edition + "overflow.html",
        lambda route: route.fulfill(body=html, content_type="text/html"),
    )
    return "overflow.html"
