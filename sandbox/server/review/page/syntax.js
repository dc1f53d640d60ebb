// Colours one line of code. It knows no grammar, only what comments, strings, numbers and keywords look like.
// An agent wrote the text, so no pattern here backtracks, and long lines stay plain.
const MAX_LINE = 1000;
const COMMENTS = [
  [/#.*/, "py pyi sh bash zsh rb pl r yaml yml toml ini cfg conf tf nix ex exs mk cmake dockerfile makefile"],
  [/\/\/.*|\/\*.*?(?:\*\/|$)/, "js mjs cjs jsx ts tsx c h cc cpp hpp cs go java kt kts rs swift scala php dart zig proto json scss"],
  [/\/\*.*?(?:\*\/|$)/, "css"],
  [/--.*/, "sql lua hs"],
  [/<!--.*?(?:-->|$)/, "html xml svg vue svelte"],
];
const KEYWORDS = new Set(`
  and as assert async await break case catch class const continue def default defer del do done elif else enum esac except
  export extends false False fi final finally fn for from func function if impl implements import in interface is lambda let
  match mod mut namespace new nil None not null or package pass private protected pub public raise return self static struct
  super switch then this throw throws trait true True try type use using val var void while with yield`.trim().split(/\s+/));
const STRING = /"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`/;
const PATTERNS = new Map(COMMENTS.flatMap(([comment, names]) => {
  const pattern = new RegExp(`(?<comment>${comment.source})|(?<string>${STRING.source})|(?<number>\\d[\\w.]*)|[\\w$]+`, "g");
  return names.split(" ").map((name) => [name, pattern]);
}));

/** For a file's name, a function from a line to its coloured stretches, each as start, end and kind. */
export function highlighter(name) {
  const pattern = PATTERNS.get(name.split(/[./]/).pop().toLowerCase());
  return (line) => {
    if (!pattern || line.length > MAX_LINE) return [];
    return [...line.matchAll(pattern)].flatMap(({ 0: text, index, groups }) => {
      const end = index + text.length;
      const word = KEYWORDS.has(text) ? "keyword" : line[end] === "(" ? "callee" : "";
      const kind = Object.keys(groups).find((group) => groups[group]) ?? word;
      return kind ? [[index, end, kind]] : [];
    });
  };
}
