"""Programs that list, copy, pack and remove files."""

_COPY = "-t,--target-directory=out:into -S,--suffix=text -f,--force"
_OWNER = "--reference=path:given -R,--recursive"
_COMPRESS = "<out>... -c,--stdout,--to-stdout:dry -l,--list:dry -t,--test:dry -S,--suffix=text unsure"

ROWS = {
    "ls|dir|vdir": "-I,--ignore=text --hide=text -w,--width=text -T,--tabsize=text --time-style=text --sort=text",
    "eza|exa|lsd": "-I,--ignore-glob=text -L,--level=text",
    "stat": "-c,--format=text --printf=text",
    "du": "-d,--max-depth=text -B,--block-size=text -t,--threshold=text --exclude=text -X,--exclude-from=in",
    "df|readlink|realpath|pathchk|lsattr|getfacl|namei|mountpoint|findmnt|dust": "read",
    "basename|dirname": "<text>...",
    "tree": "-o=out:escape -R:write",
    "file": "-C,--compile:write -m,--magic-file=in -f,--files-from=in -F,--separator=text -z,-Z,--uncompress:unsure",
    "find": "interpreter",
    "fd|fdfind": (
        "<text> -x,--exec:run+last -X,--exec-batch:run+last -e,--extension=text -t,--type=text -E,--exclude=text "
        "-d,--max-depth=text -S,--size=text -c,--color=text interpreter"
    ),
    "locate|plocate|mdfind": "<text>...",
    "tokei": "unsure -o,--output=text",
    "scc": "unsure -o,--output=out",
    "cloc": "unsure --out,--report-file=out --sql=out --extract-with=text:run",
    "mkdir": "<out>... -m,--mode=text -p,--parents",
    "rmdir|unlink|mkfifo|mknod": "<out>...",
    "rm": "<out>... -r,-R,--recursive -f,--force -d,--dir -i -v,--verbose --no-preserve-root",
    "touch": "<out>... -d,--date=text -r,--reference=path -t=text",
    "truncate|fallocate": "<out>... -s,--size=text -r,--reference=path -l,--length=text",
    "shred": "<out>... -n,--iterations=text -s,--size=text",
    "tee|sponge": "<out>... -a,--append",
    "cp": f"<in>... <out> {_COPY} -r,-R,--recursive",
    "mv": f"<out>... {_COPY}",
    "ln": f"<path>... <out> {_COPY} -s,--symbolic",
    "link": "<path> <out>",
    "install": f"<in>... <out> {_COPY} -d,--directory:inplace -m,--mode=text -o=text -g=text --strip-program=text:run",
    "chmod": f"<text> <out>... {_OWNER} unsure -r,-w,-x,-X,-s,-t,-u,-g,-o,-0,-1,-2,-3,-4,-5,-6,-7:given",
    "chown|chgrp": f"<text> <out>... {_OWNER} unsure",
    "chattr|setfacl|rename|trash|dos2unix|unix2dos|csplit|strip|ranlib|ar|cpio": "write",
    "split": "write --filter=text:run",
    "dd": "read",
    "mktemp": "<text>... -p=out --tmpdir?out --suffix=text -t",
    "patch": "write -d,--directory=dir -i,--input=in -o,--output=out -r,--reject-file=out -p=text --dry-run:dry",
    "tar": (
        "<path>... -c,--create -x,--extract,--get -t,--list -r,--append -u,--update -A,--catenate,--concatenate "
        "--delete -d,--diff,--compare -f,--file=text -C,--directory=dir -O,--to-stdout -T,--files-from=in:unsure "
        "-X,--exclude-from=in --exclude=text --transform,--xform=text --strip-components=text -z,--gzip -j,--bzip2 "
        "-J,--xz --zstd -a,--auto-compress -v,--verbose -p,--preserve-permissions -h,--dereference -m,--touch -o "
        "-k,--keep-old-files --wildcards --no-same-owner --overwrite --numeric-owner --exclude-vcs --null --totals "
        "--owner=text --group=text --sort=text --mtime=text -H,--format=text --no-recursion --full-time "
        "--no-xattrs --xattrs --acls --no-same-permissions --skip-old-files --one-file-system --ignore-failed-read "
        "-P,--absolute-names:write --remove-files:write strict"
    ),
    "gzip|gunzip|bzip2|bunzip2|pigz": _COMPRESS,
    "xz|unxz|lzma": f"{_COMPRESS} --files,--files0?in:write",
    "zstd|unzstd|lz4|brotli": f"{_COMPRESS} -o,--output=out --filelist=in:write --trace=out",
    "zcat|bzcat|xzcat|lzcat|zipinfo": "<in>...",
    "zstdcat": "<in>... -o=out --train:write unsure",
    "zip": "<out> <in>... -m,--move:write -T,--test:run -O,--out=out unsure",
    "unzip": "<in> <text>... -l:dry -p:dry -t:dry -v:dry -c:dry -z:dry -Z:dry -d=out -P=text -T:write unsure",
    "7z|7za|7zr|7zz|unrar": "write",
    "7z|7za|7zr|7zz|unrar l|t": "unsure",
    "jar": "write",
    "jar tf|tvf": "<in> <text>... unsure",
    "rsync": "write -e,--rsh=text:run+net --rsync-path=text:net --exclude=text --include=text -n,--dry-run:dry",
}
