// Returns a function that ranks the sections of the index from bookbuild/search.py for a
// query: first the definition of the term, then matching titles, then frequent mentions.
function createSearcher({ sections, entries }) {
  const EXCERPT_LENGTH = 130; // in characters
  const EXCERPT_CONTEXT = 40; // characters before the match
  const PASSAGE_WEIGHTS = { heading: 0.5, prose: 0.3, label: 0.2, code: 0.1, foreign: 0 };
  // These pages mention every term and teach none.
  const OVERVIEW_PAGES = ["index.html", "glossary.html", "definitions.html", "reading.html"];

  const contains = (text, pattern) => text.search(pattern) >= 0;
  const findSections = (pattern) => sections.filter(({ text }) => contains(text, pattern));
  const isInBook = (spellings) => findSections(Query.buildPattern(spellings)).length > 0;
  const sum = (items, getValue) => items.reduce((total, item) => total + getValue(item), 0);
  const sortByScore = (items, getScore) =>
    items
      .map((item) => [getScore(item), item])
      .sort(([a], [b]) => b - a)
      .map(([, item]) => item);

  // A term is bold where the book introduces it, so bold text is in the dictionary too.
  const boldWords = sections.flatMap(({ passages }) => passages.flatMap((p) => p.bold ?? []));
  const dictionary = new Map();
  for (const entry of [...entries, ...boldWords.map((word) => ({ spellings: [word] }))]) {
    for (const key of new Set(entry.spellings.map(Query.normalize))) {
      if (key) dictionary.set(key, [...(dictionary.get(key) ?? []), entry]);
    }
  }
  for (const section of sections) {
    section.text = section.passages.map(({ text }) => text).join("\n\n");
  }

  // Return an entry's locations: the sections that teach it, then its own row or line.
  function getLocations({ page, index, id, links = [] }) {
    if (!page) return [];
    const linked = links.map((link) => {
      const [file, anchor] = link.split("#");
      const section = sections.find((s) => s.page === file && (!anchor || s.id === anchor));
      return { section };
    });
    const section = sections.findLast((s) => s.page === page && s.passages[0].index <= index);
    const passage = section.passages.find((passage) => passage.index === index);
    return [...linked, { section, passage, id }].filter((location) => location.section);
  }

  // Return a term's spellings, pattern and locations. The syntax of `query` ranks its entries:
  // `window` is a term, `Window` a class, `window()` a function and `--window` an option.
  function resolveTerm(term, query) {
    const { word, entries, synonyms } = term;
    const isOption = word.startsWith("-");
    const type = isOption ? "option" : /[_(（]|^def /.test(query) ? "code" : "term";
    const exactWeight = /[A-Z]/.test(word) ? 2 : 0.5;
    const scoreEntry = (entry) =>
      exactWeight * entry.spellings.includes(word) + (entry.type === type);
    const ranked = sortByScore(entries, scoreEntry).slice(0, isOption ? 1 : undefined);
    const spellings = [word, ...synonyms, ...ranked.map((entry) => entry.spellings[0])];
    const locations = ranked.flatMap(getLocations);
    const pattern = Query.buildPattern(spellings);
    const sectionCount = findSections(pattern).length;
    const weight = Math.log(1 + sections.length / (1 + sectionCount)); // a rare term counts more
    return { ...term, spellings, pattern, locations, sectionCount, weight };
  }

  // Return the terms that a query is about: its glossary terms, or else its other entries.
  // The remaining words, as 계산 in 퍼플렉시티 계산, affect only the order of the results.
  function selectKeywords(terms) {
    const glossaryTerms = terms.filter(({ entries }) => entries.some((e) => e.type === "term"));
    return glossaryTerms.length ? glossaryTerms : terms.filter((term) => term.locations.length);
  }

  // Return the weighted share, from 0 to 1, of the `terms` that satisfy `predicate`.
  const getShare = (terms, predicate) =>
    sum(terms.filter(predicate), (term) => term.weight) / sum(terms, (term) => term.weight) || 0;

  // Return `text` around the first match of `pattern`, from the sentence's start if it is near.
  function getExcerpt(text, pattern) {
    const matchStart = Math.max(0, text.search(pattern));
    const sentenceStart = text.slice(0, matchStart).match(/^.*(?:[.?!] |。)/)?.[0].length ?? 0;
    const isNear = matchStart - sentenceStart <= 2 * EXCERPT_CONTEXT;
    const start = isNear ? sentenceStart : matchStart - EXCERPT_CONTEXT;
    const stop = start + EXCERPT_LENGTH;
    return `${isNear ? "" : "…"}${text.slice(start, stop)}${stop < text.length ? "…" : ""}`;
  }

  // A preview is prose. For a match in code, it is that line and the prose before it.
  function buildPreview({ section, passage, id }, pattern) {
    const prose = section.passages.filter(({ type }) => type === "prose");
    const previewed =
      (["prose", "label"].includes(passage.type) ? passage : undefined) ??
      prose.find(({ text }) => passage.type === "heading" && contains(text, pattern)) ??
      prose.findLast(({ index }) => index < passage.index) ??
      prose[0];
    const lines = passage.type === "code" ? passage.text.split("\n") : [];
    const name = id?.split(".").at(-1);
    const line =
      lines.find((line) => name && contains(line, RegExp(`^( *def |class )?${name}\\b`))) ??
      lines.find((line) => contains(line, pattern));
    return {
      prose: getExcerpt(previewed?.text ?? "", pattern),
      code: getExcerpt(line?.trim() ?? "", pattern),
    };
  }

  // Return the `results` of `query` and the `spellings` to highlight. If a word was corrected,
  // or dropped because the book lacks it, `correctedQuery` is the query that was used.
  return (query) => {
    const parsed = Query.parse(query, dictionary, isInBook).map((t) => resolveTerm(t, query));
    const terms = parsed.filter((term) => term.sectionCount || term.locations.length);
    const spellings = [...new Set(terms.flatMap((term) => term.spellings))];
    if (!terms.length) return { results: [], spellings };
    const isChanged = terms.length < parsed.length || terms.some((term) => term.isCorrected);
    const correctedQuery = isChanged ? terms.map((term) => term.word).join(" ") : undefined;
    const keywords = selectKeywords(terms);
    const pattern = Query.buildPattern(spellings);
    const phrase = Query.buildPattern([query.normalize("NFKC").trim()]);
    const phraseWeight = terms.length > 2 ? 150 : 20; // a long phrase is a quotation
    const getCoverage = (text, subset = terms) =>
      getShare(subset, (term) => contains(text, term.pattern));
    const getTaughtShare = (section) =>
      getShare(keywords, (term) => term.locations[0].section === section);
    const introducesTerm = ({ bold }) => bold?.some((text) => !text.replace(pattern, "").trim());
    const isMatch = (section) =>
      keywords.length
        ? getCoverage(section.text, keywords) === 1 || getTaughtShare(section) > 0
        : getCoverage(section.text) >= 0.5;

    const mentions = sortByScore(
      sections.filter(isMatch),
      (section) =>
        100 * getTaughtShare(section) +
        40 * getCoverage(section.title, keywords.length ? keywords : terms) +
        90 * (terms.length > 1 && getCoverage(section.title) === 1) +
        20 * (!section.chapter && getCoverage(section.title) === 1) + // the title of a page
        30 * getCoverage(section.text) +
        30 * section.passages.some(introducesTerm) +
        phraseWeight * contains(section.text, phrase) +
        10 * section.passages.some(({ text }) => getCoverage(text) === 1) +
        Math.min(section.text.match(pattern)?.length ?? 0, 15) -
        100 * OVERVIEW_PAGES.includes(section.page),
    );
    const definitions = terms.length === 1 ? terms[0].locations : [];
    const results = new Map();
    for (const location of [...definitions, ...mentions.map((section) => ({ section }))]) {
      if (results.has(location.section)) continue;
      const [bestPassage] = sortByScore(
        location.section.passages,
        (passage) =>
          getCoverage(passage.text) * terms.length +
          PASSAGE_WEIGHTS[passage.type] +
          0.1 * (contains(passage.text, phrase) + Boolean(introducesTerm(passage))),
      );
      const result = { passage: bestPassage, ...location };
      results.set(location.section, { ...result, ...buildPreview(result, pattern) });
    }
    return { results: [...results.values()], spellings, correctedQuery };
  };
}
