"""Programs that read, search and transform text and data."""

_CONTEXT = "-A,--after-context=text -B,--before-context=text -C,--context=text -m,--max-count=text"
_GREP = (
    f"<text> <in>... -e,--regexp=text:given -f,--file=in:given {_CONTEXT} --include=text --exclude=text "
    "--exclude-dir=text --exclude-from=in -d,--directories=text -D,--devices=text --label=text -r,-R,--recursive"
)
_JQ = "<text> <in>... -f,--from-file=in:given --arg=text --argjson=text --slurpfile=in --rawfile=in --indent=text"

ROWS = {
    "cat|rev|sum|cksum|md5sum|md5|sha1sum|sha224sum|sha256sum|sha384sum|sha512sum|shasum|b2sum|tsort": "<in>...",
    "head": "<in>... -n,--lines=text -c,--bytes=text",
    "tail": "<in>... -n,--lines=text -c,--bytes=text -s,--sleep-interval=text --pid=text",
    "tac": "<in>... -s,--separator=text",
    "wc": "<in>... --files0-from=in",
    "nl": "<in>... -b=text -d=text -f=text -h=text -i=text -l=text -n=text -s=text -v=text -w=text",
    "cut": "<in>... -d,--delimiter=text -f,--fields=text -c,--characters=text -b,--bytes=text",
    "paste": "<in>... -d,--delimiters=text",
    "join": "<in>... -t=text -1=text -2=text -j=text -a=text -v=text -o=text -e=text",
    "column": "<in>... -s,--separator=text -o,--output-separator=text -c=text -N=text",
    "fold|fmt|pr|expand|unexpand": "<in>... -w,--width=text",
    "comm|cmp|hexdump|hd|od|strings|base32|basenc": "<in>...",
    "ptx": "<in>... -G,--traditional:write",
    "look": "<text> <in>...",
    "base64": "<in>... -w,--wrap=text -o,--output=out",
    "diff|colordiff": "<in>... -x,--exclude=text -I=text -U=text -C=text -W=text -L,--label=text -F=text",
    "diff3|sdiff": "<in>... -o,--output=out --diff-program=text:run",
    "diffstat|delta|bat|batcat|less|more|most|glow|zless|zmore|zdiff|zcmp": "<in>... unsure -o,-O,--log-file=out",
    "tr|numfmt|seq|factor|expr|yes|echo|envsubst|col|colrm|cal|ncal|bc": "<text>...",
    "printf|test|[": "read",
    "sort": (
        "<in>... -o,--output=out:escape -T,--temporary-directory=out --compress-program=text:run "
        "-k,--key=text -t,--field-separator=text -S,--buffer-size=text --parallel=text --files0-from=in "
        "--random-source=in -n -r -u -h -V -f -z -s -g -b"
    ),
    "uniq": "<in> <out>... -f,--skip-fields=text -s,--skip-chars=text -w,--check-chars=text",
    "shuf": "<in>... -o,--output=out -n,--head-count=text -i,--input-range=text --random-source=in",
    "iconv": "<in>... -o,--output=out -f,--from-code=text -t,--to-code=text",
    "xxd": "go ordered <in> <out>... -l,-len=text -s,-seek=text -c,-cols=text -g=text -o=text -n,-name=text",
    "grep|egrep|fgrep": _GREP,
    "zgrep|zegrep|bzgrep|xzgrep": f"{_GREP} unsure",
    "rg": (
        f"<text> <in>... -e,--regexp=text:given -f,--file=in:given --files:given --type-list:given {_CONTEXT} "
        "-g,--glob=text --iglob=text -t,--type=text -T,--type-not=text --type-add=text -r,--replace=text "
        "-j,--threads=text -M,--max-columns=text -d,--max-depth=text --max-filesize=text -E,--encoding=text "
        "--sort=text --sortr=text --color=text --colors=text --ignore-file=in --engine=text --pre=text:run "
        "--pre-glob=text --hostname-bin=text:run -n -i -l -S -F -w -o -v -c -U --hidden --ignore"
    ),
    "ag|ack": f"<text> <in>... {_CONTEXT} -G=text --ignore=text --pager=text:run unsure",
    "ast-grep": "unsure -U,--update-all:write -i,--interactive:write -p,--pattern=text -r,--rewrite=text",
    "ast-grep new|test|lsp": "write",
    "sed|gsed": (
        "<sed> <in>... strict -e,--expression=sed:given -f,--file=in:given+run -i,--in-place?text:inplace "
        "-n,--quiet,--silent -E,-r,--regexp-extended -s,--separate -z,--null-data -u,--unbuffered "
        "-l,--line-length=text --posix --debug --sandbox --follow-symlinks -b,--binary"
    ),
    "awk|gawk|mawk|nawk": (
        "<awk> <in>... strict ordered -F,--field-separator=text -v,--assign=text -e,--source=awk:given "
        "-f,--file=in:given+run -i,--include=text:run+inplace -b -k,--csv -P,--posix -r,--re-interval -S,--sandbox -M"
    ),
    "sd": "<text> <text> <out>... -p,--preview:dry -f,--flags=text",
    "ed|ex|vi|vim|nvim|nano|emacs|code|dc": "run interpreter",
    "jq|gojq": _JQ,
    "yq|jaq|tomlq|xq": f"{_JQ} -i,--inplace,--in-place:inplace -s,--split-exp:write -o=text -p=text -I=text unsure",
    "json.tool": "<in> <out>... --indent=text",
    "xmllint": "<source>... go -o,-output=out -shell:run -xpath=text unsure",
    "csvlook|csvcut|csvstat|csvgrep|pdfinfo": "unsure",
    "identify|ffprobe|mediainfo": "<source>... unsure",
    "pdftotext": "<in> <out> go write -f=text -l=text",
    "nm|objdump|readelf|size|addr2line|c++filt|otool|javap": "unsure",
    "man|info|whatis|apropos": "<text>... unsure -P,--pager=text:run -H,--html?text:run -o,--output=out",
    "openssl": "run",
    "openssl version|rand|dgst|sha256|md5|base64|x509": "go unsure -out,-writerand=out -in=in -CAcreateserial:write",
    "openssl s_client": "go net -connect=url <text>...",
}
