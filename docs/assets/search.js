// The search dialog, and navigation to a result. A result's URL holds the spellings to
// highlight (h) and the passage index (at). CSS highlights leave the DOM unchanged.
(() => {
  const MESSAGES = {
    ko: {
      search: "검색",
      close: "닫기",
      hint: "용어, 함수 이름, 옵션으로 찾을 수 있습니다.",
      loading: "검색 색인을 불러오는 중입니다.",
      failed: "검색 색인을 불러오지 못했습니다.",
      retry: "다시 시도",
      formatCorrection: (typed, corrected, count) =>
        `‘${typed}’ 대신 ‘${corrected}’ 검색 결과 ${count}개를 표시합니다.`,
      formatCount: (count) => (count ? `검색 결과 ${count}개` : "검색 결과가 없습니다."),
    },
    ja: {
      search: "検索",
      close: "閉じる",
      hint: "用語、関数名、オプションで検索できます。",
      loading: "検索用の索引を読み込んでいます。",
      failed: "検索用の索引を読み込めませんでした。",
      retry: "再試行",
      formatCorrection: (typed, corrected, count) =>
        `「${typed}」の代わりに「${corrected}」の検索結果 ${count} 件を表示します。`,
      formatCount: (count) => (count ? `検索結果 ${count} 件` : "見つかりませんでした。"),
    },
  }[document.documentElement.lang];

  function createElement(tag, properties, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  // Return a range for each match of `pattern` in `element`, even one that spans several nodes.
  function findMatchRanges(element, pattern) {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    const nodes = [];
    let text = "";
    while (walker.nextNode()) {
      nodes.push([walker.currentNode, text.length]);
      text += walker.currentNode.data;
    }
    const getBoundary = (offset, characterIndex) => {
      const [node, start] = nodes.findLast(([, start]) => start <= characterIndex);
      return [node, offset - start];
    };
    return [...text.matchAll(pattern)].map(({ index, 0: { length } }) => {
      const range = new Range();
      range.setStart(...getBoundary(index, index));
      range.setEnd(...getBoundary(index + length, index + length - 1));
      return range;
    });
  }

  function setHighlight(name, ranges) {
    CSS.highlights?.set(name, new Highlight(...ranges));
  }

  function revealMatch(shouldScroll) {
    const parameters = new URLSearchParams(location.search);
    const passage = document.querySelector(`[data-passage="${parseInt(parameters.get("at"))}"]`);
    const spellings = parameters.getAll("h").filter(Boolean);
    if (!passage || !spellings.length) return;
    const pattern = Query.buildPattern(spellings);
    const line = passage.querySelector(":target");
    const [match = passage] = findMatchRanges(line ?? passage, pattern);
    setHighlight("search-match", findMatchRanges(document.querySelector("article"), pattern));
    for (let ancestor = passage; ancestor; ancestor = ancestor.parentElement) {
      if (ancestor.matches("details")) ancestor.open = true;
    }
    if (!shouldScroll) return;
    const getMatchRect = () => match.getClientRects()[0] ?? passage.getBoundingClientRect();
    const scroller =
      passage.closest(".md-typeset__scrollwrap") ?? passage.querySelector(":scope > code");
    scroller?.scrollTo(0, 0);
    scroller?.scrollBy(Math.max(0, getMatchRect().right + 32 - scroller.getBoundingClientRect().right), 0);
    scrollBy(0, getMatchRect().top - innerHeight / 4);
  }

  const input = createElement("input", {
    type: "search",
    name: "query",
    placeholder: MESSAGES.search,
    ariaLabel: MESSAGES.search,
    autocapitalize: "off",
    autocomplete: "off",
    spellcheck: false,
    value: new URLSearchParams(location.search).get("q") ?? "",
  });
  const closeButton = createElement("button", { onclick: () => dialog.close() }, MESSAGES.close);
  const status = createElement("p", { role: "status" }, MESSAGES.hint);
  const retryButton = createElement("button", { className: "retry", hidden: true }, MESSAGES.retry);
  const list = createElement("ol", {});
  const dialog = createElement(
    "dialog",
    { className: "search", ariaLabel: MESSAGES.search },
    createElement("header", {}, input, closeButton),
    status,
    retryButton,
    list,
  );
  const button = createElement("button", { className: "search-button", ariaLabel: MESSAGES.search });
  button.append(createElement("span", {}, MESSAGES.search));
  document.querySelector(".md-header__inner").append(button);
  document.body.append(dialog);

  let indexScript;
  let requestCount = 0;
  let search;

  function renderResults() {
    const query = input.value.trim();
    const { results, spellings, correctedQuery } = search(query);
    if (correctedQuery) {
      status.textContent = MESSAGES.formatCorrection(query, correctedQuery, results.length);
    } else {
      status.textContent = query ? MESSAGES.formatCount(results.length) : MESSAGES.hint;
    }
    const items = results.map(({ section, passage, id, prose, code }) => {
      const highlights = spellings.map((spelling) => ["h", spelling]);
      const parameters = new URLSearchParams([["q", input.value], ...highlights, ["at", passage.index]]);
      const link = createElement(
        "a",
        { href: `${section.page}?${parameters}#${id ?? section.id}` },
        createElement("small", {}, section.chapter),
        createElement("strong", {}, section.title),
        createElement("p", {}, prose),
        createElement("code", {}, code),
      );
      return createElement("li", {}, link);
    });
    list.replaceChildren(...items);
    list.scrollTop = 0;
    const pattern = Query.buildPattern(spellings);
    const parts = [...list.querySelectorAll("strong, p, code")];
    setHighlight("search-preview", parts.flatMap((part) => findMatchRanges(part, pattern)));
  }

  // Request the index, unless it has loaded or is loading. A failure allows another request.
  function loadIndex() {
    if (indexScript) return;
    status.textContent = MESSAGES.loading;
    retryButton.hidden = true;
    // A truncated script fires "load" too, without defining the index.
    const handleResponse = () => {
      if (globalThis.SEARCH_INDEX) {
        search = createSearcher(SEARCH_INDEX);
        renderResults();
        return;
      }
      indexScript.remove();
      indexScript = undefined;
      status.textContent = MESSAGES.failed;
      retryButton.hidden = false;
    };
    // The query string keeps a retry from getting the failed response from a cache.
    const src = requestCount++ ? `search-index.js?retry=${Date.now()}` : "search-index.js";
    indexScript = createElement("script", { src, onload: handleResponse, onerror: handleResponse });
    document.head.append(indexScript);
  }

  function openDialog() {
    dialog.showModal();
    input.select();
    loadIndex();
  }

  button.addEventListener("click", openDialog);
  input.addEventListener("input", () => (search ? renderResults() : loadIndex()));
  retryButton.addEventListener("click", () => {
    input.focus();
    loadIndex();
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    openDialog();
  });
  dialog.addEventListener("keydown", (event) => {
    event.stopPropagation(); // otherwise the theme navigates on "n" and "p"
    if (event.isComposing || event.keyCode === 229) return; // the IME handles this key
    const focusable = [input, ...list.querySelectorAll("a")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) focusable[focusable.indexOf(document.activeElement) + step]?.focus();
    else if (event.key === "Enter" && event.target === input) focusable[1]?.click();
    else if (event.key === "Escape") dialog.close();
    else return;
    event.preventDefault();
  });
  dialog.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    if (link || event.target === dialog) dialog.close();
    // No page loads if the URL differs at most in its fragment.
    if (link?.pathname === location.pathname && link.search === location.search) {
      event.preventDefault();
      location.hash = link.hash;
      revealMatch(true);
    }
  });

  // After a reload or a history traversal, the browser restores the scroll position.
  addEventListener("load", async () => {
    await document.fonts.ready;
    revealMatch(performance.getEntriesByType("navigation")[0].type === "navigate");
  });
})();
