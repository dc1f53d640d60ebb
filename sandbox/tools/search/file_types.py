"""The names that grep's `file_type` takes. They are ours, so that a lane without ripgrep knows them too."""

_TYPES = {
    "c": "*.c *.h",
    "clojure": "*.clj *.cljc *.cljs",
    "cmake": "*.cmake CMakeLists.txt",
    "config": "*.cfg *.conf *.config *.ini",
    "cpp c++": "*.cpp *.cc *.cxx *.h *.hh *.hpp *.hxx *.inl",
    "cs csharp c#": "*.cs",
    "css": "*.css *.scss",
    "docker dockerfile": "*Dockerfile*",
    "elixir": "*.ex *.exs *.eex *.heex",
    "erlang": "*.erl *.hrl",
    "fortran": "*.f *.F *.f90 *.F90 *.f95",
    "go golang": "*.go",
    "groovy": "*.groovy *.gradle",
    "haskell": "*.hs *.lhs",
    "html": "*.html *.htm *.ejs",
    "java": "*.java *.jsp",
    "js javascript": "*.js *.jsx *.mjs *.cjs *.vue",
    "julia": "*.jl",
    "jupyter": "*.ipynb",
    "kotlin": "*.kt *.kts",
    "make makefile": "Makefile makefile GNUmakefile *.mk *.mak",
    "md markdown": "*.md *.markdown *.mdx",
    "objc": "*.m *.h",
    "ocaml": "*.ml *.mli",
    "perl": "*.pl *.pm *.t",
    "php": "*.php *.phtml",
    "protobuf": "*.proto",
    "ps powershell": "*.ps1 *.psm1 *.psd1",
    "py python": "*.py *.pyi",
    "r": "*.r *.R *.Rmd",
    "readme": "README*",
    "ruby": "*.rb *.gemspec *.rake Gemfile Rakefile",
    "rust": "*.rs",
    "sass": "*.sass *.scss",
    "scala": "*.scala *.sbt",
    "sh shell bash": "*.sh *.bash *.zsh .bashrc .zshrc .profile",
    "tex latex": "*.tex *.bib *.sty *.cls",
    "tf terraform": "*.tf *.tfvars",
    "ts typescript": "*.ts *.tsx *.mts *.cts",
    "txt text": "*.txt",
    "xml": "*.xml *.xsd *.xsl *.xslt",
    "yaml yml": "*.yaml *.yml",
}
_BY_NAME = {name: tuple(patterns.split()) for names, patterns in _TYPES.items() for name in names.split()}


def names_for(file_type: str) -> tuple[str, ...]:
    """Patterns for file names. A type that is not listed is taken for an extension."""
    extension = file_type.lstrip("*.")
    return _BY_NAME.get(extension.lower(), (f"*.{extension}",))
