// Parses a search query. Korean attaches particles to words and Japanese has no spaces,
// so words match as substrings, regardless of spacing and spelling variants.
const Query = (() => {
  const VARIANT_KANA = "ァィゥェォヵヶッャュョヮヂヅ";
  const CANONICAL_KANA = "アイウエオカケツヤユヨワジズ";
  const KATAKANA_OFFSET = 0x60; // from a hiragana's code point to its katakana's
  const SEPARATOR = "[\\s_・·\\-ー]";
  const KOREAN_SUFFIXES =
    "들?(?:이?[란랑나]|이?라[는고]|에서|에게|으?로|부터|까지|보다|처럼|[은는이가을를의에와과도만])" +
    "(?:[은는의도]|부터)?|들|[입합됩]니다|[이한된했]다|[하되][다는기면고]|해서|[한할된]";
  const JAPANESE_SUFFIXES =
    "について|における|って|から|まで|する|した|[でにとへ][はの]|[のをがはにでとへもや]";
  const SUFFIX = new RegExp(`^(?:${KOREAN_SUFFIXES}|${JAPANESE_SUFFIXES})$`);
  const JAPANESE_WORD_BOUNDARY = new RegExp(
    `(?<=[^ぁ-ゖ\\s][ぁ-ゖ]{0,3})(?:${JAPANESE_SUFFIXES})(?![ぁ-ゖ])`,
    "g",
  );
  const PARTICLE = new RegExp(`^(?:${JAPANESE_SUFFIXES}|이?란)$`);
  const METHOD_WORD = /방법|사용법|方法|やり方|仕方|使い方/g;
  const STOP_WORD = new RegExp(
    "^(?:what|how|why|is|are|do|does|i|an?|the|to|of|in|for|and|def|class|" +
      "뜻|의미|정의|무엇.*|뭐.*|뭔.*|어떻게|왜|법|하는|하나요|意味|定義|何|なぜ|どう[ぁ-ゖ]*|" +
      `${METHOD_WORD.source})$`,
    "i",
  );
  // The verbs of a query with several terms. A word that starts with one stands for its row.
  const SYNONYMS = [
    "채점 측정 평가 재는 재기 採点 測定 計測 評価 測る 測り",
    "계산 구하 計算 算出 求め",
    "비교 견주 比較 比べ",
    "제거 제외 빼기 빼는 除去 除外 除く 取り除",
    "절약 줄이 줄여 節約 削減 減ら",
  ].map((row) => row.split(" "));
  const segmenter = new Intl.Segmenter("ja", { granularity: "word" });

  const shiftCharacter = (character, offset) =>
    String.fromCharCode(character.charCodeAt(0) + offset);
  const escapeRegExp = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

  // Return `text` without case, separators, long-vowel marks or kana variants.
  const normalize = (text) =>
    text
      .normalize("NFKC")
      .toLowerCase()
      .replace(new RegExp(SEPARATOR, "g"), "")
      .replace(/[ぁ-ゖ]/g, (kana) => shiftCharacter(kana, KATAKANA_OFFSET))
      .replace(/./g, (character) => CANONICAL_KANA[VARIANT_KANA.indexOf(character)] ?? character);

  // Return the source of a RegExp for every string that normalizes as `spelling` does.
  function buildPatternSource(spelling) {
    if (/^[-−]\d/.test(spelling)) return `[-−]${escapeRegExp(spelling.slice(1))}`;
    if (spelling.startsWith("-") || normalize(spelling).length < 2) return escapeRegExp(spelling);
    const atoms = [...normalize(spelling)].map((character) => {
      if (!/[ァ-ヶ]/.test(character)) return escapeRegExp(character);
      const variants = [...VARIANT_KANA].filter((_, i) => CANONICAL_KANA[i] === character);
      const katakana = [character, ...variants];
      return `[${katakana.map((kana) => kana + shiftCharacter(kana, -KATAKANA_OFFSET)).join("")}]ー?`;
    });
    // A match across a separator must start a word, or 온도 would match 나온 도표.
    const separated = `(?<![a-z가-힣])${atoms.join(`${SEPARATOR}?`)}`;
    return [atoms.join(""), separated, escapeRegExp(spelling)].join("|");
  }

  // Return a global RegExp that matches any of `spellings`.
  function buildPattern(spellings) {
    const longestFirst = spellings.toSorted((a, b) => b.length - a.length);
    return new RegExp(longestFirst.map(buildPatternSource).join("|"), "gi");
  }

  function computeEditDistance(a, b) {
    let row = [...Array(b.length + 1).keys()];
    for (let i = 0; i < a.length; i++) {
      const next = [i + 1];
      for (let j = 0; j < b.length; j++) {
        next.push(Math.min(next[j] + 1, row[j + 1] + 1, row[j] + (a[i] !== b[j])));
      }
      row = next;
    }
    return row.at(-1);
  }

  // Return the one of `keys` nearest to `word`, within one edit per four characters.
  function findNearestKey(word, keys) {
    const decomposed = normalize(word).normalize("NFD"); // splits Hangul into jamo
    let [nearest, minDistance] = [undefined, Math.floor(decomposed.length / 4) + 1];
    for (const key of keys) {
      const distance = computeEditDistance(decomposed, key.normalize("NFD"));
      if (distance < minDistance) [nearest, minDistance] = [key, distance];
    }
    return nearest;
  }

  function splitWords(query) {
    return query
      .normalize("NFKC")
      .replace(/(^|\s)(?:[‐-―−ー]+|-)(?=[a-z]{2})/gi, "$1--") // dashes from phones and IMEs
      .replace(/(--[\w-]+)(?:=\S*|\s+(?:[\d.,]+|[A-Z]+)(?!\S))/g, "$1") // an option's value
      .replace(/(?<=\w\w)\([^)]*\)?/g, "") // a call's arguments
      .replace(/(?<=.)(?:とは|って)(?:何|なに|なん)?(?:です)?か?\??$/, "")
      .replace(METHOD_WORD, " $& ")
      .replace(JAPANESE_WORD_BOUNDARY, " $& ")
      .split(/[\s"'`“”‘’「」『』?!、。]+|[,.:](?!\S)/)
      .filter(Boolean);
  }

  // Return each prefix of `text` that a suffix follows, shortest first: the stem of
  // 오버플로는 may be 오버플 or 오버플로.
  const getStems = (text) =>
    text.split("").flatMap((_, i) => (SUFFIX.test(text.slice(i)) ? text.slice(0, i).trim() : []));
  const getForms = (text) => [text, ...getStems(text).reverse(), text.replace(/s$/i, "")];

  const getSynonyms = (word) =>
    SYNONYMS.find((row) => row.some((synonym) => word.startsWith(synonym))) ?? [];

  // Return the terms of `query`. Each has a `word`, the index `entries` that it names, its
  // `synonyms`, and `isCorrected`, which is true if `word` replaces a misspelling.
  // `dictionary` maps a normalized spelling to entries; `isInBook` tests a list of spellings.
  function parse(query, dictionary, isInBook) {
    const isKnown = (text) => dictionary.has(normalize(text));
    const getEntries = (text) =>
      getForms(text).flatMap((form) => dictionary.get(normalize(form)) ?? []);
    const isWord = (text) => text.length > 1 && isInBook([text, ...getSynonyms(text)]);
    const words = splitWords(query);
    const hasContentWord = words.some((word) => !STOP_WORD.test(word));
    const hasKnownWord = words.some((word) => getEntries(word).length);

    // Return the book's spelling of `typed` or of its stem `word`, if one is near enough.
    function correctSpelling(typed, word) {
      // Next to a known term, a short word is more likely an ordinary word than a typo.
      if (hasKnownWord && word.length < 3) return undefined;
      const key =
        findNearestKey(typed, dictionary.keys()) ?? findNearestKey(word, dictionary.keys());
      return dictionary.get(key)?.[0].spellings.find((spelling) => normalize(spelling) === key);
    }

    // Return the words that were typed without spaces as `word`, unless it is a misspelling.
    function splitCompound(word, hasCorrection) {
      const [head, tail] =
        [...word]
          .map((_, i) => [word.slice(0, i), word.slice(i)])
          .findLast(([head, tail]) => isKnown(head) && isWord(tail)) ?? [];
      if (head && (!hasCorrection || isKnown(tail) || /^[一-鿿]/.test(tail))) return [head, tail];
      if (hasCorrection || !/[ぁ-ゖ一-鿿]/.test(word)) return undefined;
      const segments = [...segmenter.segment(word)].map(({ segment }) => segment);
      if (segments.length === 1) return undefined;
      return segments.filter((segment) => !/^[ぁ-ゖ]+$/.test(segment)); // particles, inflections
    }

    const terms = [];
    while (words.length) {
      let length = words.length; // the longest prefix that names an entry, or one word
      while (length > 1 && !getEntries(words.slice(0, length).join(" ")).length) length--;
      const typed = words.splice(0, length).join(" ");
      if (terms.length && PARTICLE.test(typed)) continue;
      if (hasContentWord && STOP_WORD.test(typed)) continue;
      const word =
        getForms(typed).find(isKnown) ?? getStems(typed).find((stem) => stem.length > 1) ?? typed;
      const synonyms = terms.length || words.length ? getSynonyms(typed) : [];
      let correction;
      if (!getEntries(typed).length && !isInBook([word, ...synonyms])) {
        correction = correctSpelling(typed, word);
        const parts = splitCompound(word, correction !== undefined);
        if (parts) {
          words.unshift(...parts);
          continue;
        }
      }
      const entries = [...new Set(getEntries(correction ?? typed))];
      terms.push({ word: correction ?? word, entries, synonyms, isCorrected: Boolean(correction) });
    }
    return terms;
  }

  return { normalize, buildPattern, parse };
})();
