// What the highlighter knows of each language: a pattern for each kind of token, tried in order.
// A string or comment that is never closed still matches, to the end, so no text is scanned twice.

const either = (...patterns) => new RegExp(patterns.map((pattern) => pattern.source).join("|"));
const words = (list) => new RegExp(`\\b(?:${list.trim().split(/\s+/).join("|")})\\b`);

const HASH = /(?<!\S)#.*/;
const SLASHES = /\/\/.*/;
const BLOCK = /\/\*[^]*?(?:\*\/|(?![^]))/;
const DOUBLE = /"(?:[^"\\\n]|\\[^])*"?/;
const SINGLE = /'(?:[^'\\\n]|\\[^])*'?/;
const CHARACTER = /'(?:[^'\\\n]|\\.\w{0,8})'/;
const BACKTICK = /`(?:[^`\\]|\\[^])*`?/;
const TRIPLE = /"""[^]*?(?:"""|(?![^]))|'''[^]*?(?:'''|(?![^]))/;
const QUOTED = either(DOUBLE, SINGLE);
const NUMBER = /\b\d[\w.]*/;
const CALL = /\b[A-Za-z_]\w*(?=\()/;

const program = (comment, string, keywords) => ({ comment, string, keyword: words(keywords), number: NUMBER, name: CALL });
const likeC = (keywords, string = either(DOUBLE, CHARACTER)) =>
  program(either(SLASHES, BLOCK), string, `break case const continue else false for if return true while ${keywords}`);

const LANGUAGES = {
  "python py python3": program(
    /#.*/,
    either(TRIPLE, QUOTED),
    `False None True and as assert async await break case class continue def del elif else except finally for from
     global if import in is lambda match nonlocal not or pass raise return try while with yield`,
  ),
  "javascript js jsx mjs typescript ts tsx": likeC(
    `as async await catch class default delete do enum export extends finally from function implements import in
     instanceof interface let new null of static super switch this throw try type typeof undefined var void yield`,
    either(QUOTED, BACKTICK),
  ),
  "c h cpp c++ cc cuda": likeC(
    `auto bool catch char class constexpr default define delete do double enum extern float goto include inline int
     long namespace new nullptr private protected public short signed sizeof static struct switch template this throw
     try typedef typename union unsigned using virtual void`,
  ),
  "java csharp cs c# kotlin kt scala swift dart": likeC(
    `abstract async await bool boolean catch char class default do double enum extends final finally float foreach fun
     func guard implements import in int interface let long namespace new nil null override package private protected
     public static string struct super switch this throw throws try using val var void when`,
  ),
  "go golang": likeC(
    "chan default defer func go import interface map nil package range select struct switch type var",
    either(DOUBLE, CHARACTER, BACKTICK),
  ),
  "rust rs": likeC(
    `Self as async await crate dyn enum fn impl in let loop match mod move mut pub ref self static struct trait type
     unsafe use where`,
  ),
  php: likeC("as class echo elseif extends foreach function namespace new null private public static use", QUOTED),
  "ruby rb": program(
    HASH,
    QUOTED,
    `begin case class def do else elsif end ensure false if module nil require rescue return self true unless until
     when while yield`,
  ),
  "bash sh shell zsh console": {
    comment: HASH,
    string: QUOTED,
    keyword: words("case do done elif else esac export fi for function if in local return then until while"),
    name: /\$\{?\w+\}?/,
  },
  sql: {
    ignoreCase: true,
    ...program(
      either(/--.*/, BLOCK),
      QUOTED,
      `all alter and as asc between by case create delete desc distinct drop else end exists foreign from group having
       in index inner insert into is join key left like limit not null on or order outer primary references right
       select set table then union update values when where with`,
    ),
  },
  "json jsonc jsonl": {
    name: /"[^"\\\n]*"(?=:)/,
    string: DOUBLE,
    comment: SLASHES,
    keyword: words("true false null"),
    number: NUMBER,
  },
  "yaml yml toml ini": {
    comment: HASH,
    string: either(DOUBLE, /(?<!\w)'[^'\n]*'?/),
    name: /(?<![\w.-])[\w.-]+(?=:\s| ?=)/,
    keyword: words("true false null"),
    number: NUMBER,
  },
  "html xml svg vue": {
    comment: /<!--[^]*?(?:-->|(?![^]))/,
    keyword: /<[/!?]?[\w:-]+|\/?>/,
    string: /(?<==)(?:"[^"\n]*"?|'[^'\n]*'?)/,
    name: /(?<![\w:-])[\w:-]+(?==)/,
  },
  "css scss": { comment: BLOCK, string: QUOTED, keyword: /@[\w-]+/, name: /(?<![\w-])[\w-]+(?=: )/, number: NUMBER },
  "diff patch": { comment: /^@@.*/, string: /^\+.*/, keyword: /^-.*/ },
};

/** For each name of a language, one pattern whose named groups are the kinds of token. */
export const PATTERNS = new Map(
  Object.entries(LANGUAGES).flatMap(([names, { ignoreCase, ...kinds }]) => {
    const groups = Object.entries(kinds).map(([kind, pattern]) => `(?<${kind}>${pattern.source})`);
    const pattern = new RegExp(groups.join("|"), ignoreCase ? "gim" : "gm");
    return names.split(" ").map((name) => [name, pattern]);
  }),
);
