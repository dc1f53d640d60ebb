"""Rows for the everyday programs of a Unix system. `rows.py` explains the notation."""


# Programs that list, copy, pack and remove files.

_COPY = "-t,--target-directory=out:into -S,--suffix=text -f,--force"
_OWNER = "--reference=path:given -R,--recursive"
_COMPRESS = "<out>... -c,--stdout,--to-stdout:dry -l,--list:dry -t,--test:dry -S,--suffix=text unsure"

FILE_ROWS = {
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


# Programs that read, search and transform text and data.

_CONTEXT = "-A,--after-context=text -B,--before-context=text -C,--context=text -m,--max-count=text"
_GREP = (
    f"<text> <in>... -e,--regexp=text:given -f,--file=in:given {_CONTEXT} --include=text --exclude=text "
    "--exclude-dir=text --exclude-from=in -d,--directories=text -D,--devices=text --label=text -r,-R,--recursive"
)
_JQ = "<text> <in>... -f,--from-file=in:given --arg=text --argjson=text --slurpfile=in --rawfile=in --indent=text"

TEXT_ROWS = {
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


# Builtins, wrappers, processes and the machine.

_DAEMON = "job run"

SYSTEM_ROWS = {
    # Builtins. What they do to the shell's own state is in state.py.
    ":|true|false|exit|return|break|continue|shift|pwd|dirs|type|help|times|caller|unalias": "<text>...",
    "umask": "<text:unsure>...",
    "ulimit": "<text:unsure>... -c:unsure -n=text -s=text -u=text -v=text",  # a core dump is a file in the directory
    "export|declare|typeset|local|readonly|set|shopt|let|alias|hash|enable": "<text>...",
    "cd|pushd|popd": "read",
    "read": "ordered <var>... -a=var -d=text -i=text -n=text -N=text -p=text -t=text -u=text -r -s",
    "mapfile|readarray": "ordered <var>... -C=text:run -c=text -d=text -n=text -O=text -s=text -u=text -t",
    "unset": "ordered <var>... -f -v -n",
    "getopts": "ordered <text> <var> <text>...",
    "wait": "<text>... -p=var",
    "history": "<text>... -w,-a:write",
    "jobs": "<text>... peek -x:run",
    "source|.": "run interpreter <in>",
    "eval|trap|bash|sh|dash|ash|zsh|ksh|mksh|fish": "interpreter",
    "fc|compgen|complete|bind|csh|tcsh|pwsh|expect|parallel|at|batch": "run interpreter",
    "script": "run interpreter -c,--command=sh",
    # Wrappers
    "command": "wrap strict <cmd> -v,-V -p",
    "builtin|nohup|chronic": "wrap strict <cmd>",
    "busybox|unbuffer": "wrap strict unsure <cmd>",
    "exec": "wrap strict <cmd> -c:unsure -l:unsure -a=text:run",
    "env": (
        "wrap strict <cmd> -i,--ignore-environment -0,--null -u,--unset=text -C,--chdir=dir -v,--debug "
        "-S,--split-string=sh:run+last"
    ),
    "timeout|gtimeout": (
        "wrap strict <text> <cmd> -s,--signal=text -k,--kill-after=text -p,--preserve-status -f,--foreground "
        "-v,--verbose"
    ),
    "nice": "wrap strict <cmd> -n,--adjustment=text -0,-1,-2,-3,-4,-5,-6,-7,-8,-9",
    "ionice": "wrap strict <cmd> -c,--class=text -n,--classdata=text -t,--ignore",
    "stdbuf": "wrap strict <cmd> -i,--input=text -o,--output=text -e,--error=text",
    "taskset": "wrap strict <text> <cmd> -c,--cpu-list -a",
    "time": "wrap strict <cmd> -p,--portability -v,--verbose -l -q -a,--append -f,--format=text -o,--output=out",
    "xargs": (
        "wrap strict <cmd> -0,--null -a,--arg-file=in -d,--delimiter=text -E=text -e,--eof?text -I=text "
        "-i,--replace?text -L=text -l,--max-lines?text -n,--max-args=text -P,--max-procs=text -r,--no-run-if-empty "
        "-s,--max-chars=text -t,--verbose -x,--exit"
    ),
    "watch": "wrap strict <cmd> -n,--interval=text -d,--differences?text -t,--no-title -g,--chgexit -e -c -x,--exec",
    "setsid": "wrap strict job <cmd> -f,--fork -w,--wait -c,--ctty",
    "flock": "run <out> <cmd> -w,--wait,--timeout=text -E,--conflict-exit-code=text",
    "sudo|doas|pkexec": "run <cmd> -u,--user=text -g,--group=text -p=text -C=text -D,--chdir=dir -h=text -R=text",
    "su|runuser": "run <text>... -c,--command=sh",
    "chroot": "run <path> <cmd>",
    "strace|ltrace": "run <cmd> -o=out -e=text -p=text:job -s=text -u=text -P=path",
    "unshare|nsenter|fakeroot|valgrind|caffeinate|cross-env|prlimit|setpriv|dbus-run-session": "run <cmd>",
    "xvfb-run": "run <cmd> -s,--server-args=text -n,--server-num=text -e,--error-file=out",
    "chrt": "run <text> <cmd>",
    "direnv": "run",
    "direnv exec": "run <path> <cmd>",
    "dotenv": "run <cmd> -e,-f,--file=path -v=text",
    "dotenv run": "run <cmd>",
    "rtk": "wrap unsure <cmd>",
    "rtk proxy|test|err|summary": "wrap unsure <cmd>",
    "hyperfine": "run <sh>... -w,--warmup=text -r,--runs=text -p,--prepare=sh",
    # Facts about the machine
    "whoami|id|groups|logname|who|w|users|tty|uname|nproc|uptime|free|locale|printenv|getconf|hostid": "<text>...",
    "which|whereis|sleep|uuidgen|mcookie|tput|clear|lscpu|lsblk|lsb_release|sw_vers|vmstat|iostat|lsmod": "<text>...",
    "getent": "<text>... unsure",
    "getent hosts|ahosts|ahostsv4|ahostsv6": "net <url>...",
    "date": "<text>... -j -s,--set=text:write -d,--date=text -f,--file=in -r,--reference=path -I,--iso-8601?text",
    "hostname": "<text:write>... -F,--file=in:write",
    "arch": "<text:run>...",
    "ldd|fc-list|last|nvidia-smi": "unsure",
    "dmesg": "unsure -C,--clear:write -c,--read-clear:write -D,--console-off:write -E,--console-on:write -n=text:write",
    "journalctl": (
        "<text>... unsure --rotate:write --flush:write --sync:write --vacuum-time=text:write --vacuum-size=text:write "
        "--vacuum-files=text:write"
    ),
    "sysctl": "<text>... unsure -w,--write:write -p,-f,--load?in:write --system:write",
    "mount": "<path:write>... -a,--all:write -t=text",
    "umount|mkfs|mkswap|fdisk|parted|wipefs|useradd|usermod|userdel|groupadd|passwd|sync": "write",
    "ldconfig": "write -p,--print-cache:dry",
    "shutdown|reboot|halt|poweroff|open|xdg-open|osascript|pbcopy|xclip|notify-send": "run",
    "crontab": "write -l:dry",
    # Processes and local services
    "ps|pgrep|pidof|pstree|top|netstat": "<text>... peek",
    "lsof": "<text>... peek -D=text:write",
    "ss": "<text>... peek -K,--kill:job -D,--diag=out",
    "fuser": "<text>... peek -k,--kill:job",
    "ifconfig": "<text> <text:write>... peek unsure",
    "ip": "<text:run>... peek unsure",
    "ip a|addr|address|l|link|r|route|n|neigh|rule": "<text:write>... peek unsure",
    "ip a|addr|address|l|link|r|route|n|neigh|rule show|list|get": "<text>... peek unsure",
    "kill": "<text>... job -9 -s,--signal=text -l,-L,--list:dry",
    "pkill|killall|renice|disown|fg|bg": "<text>... job",
    "tmux": f"{_DAEMON} -V:dry",
    "screen|pm2|supervisorctl|systemctl|service|launchctl|nginx|redis-server|pg_ctl|mongod": _DAEMON,
    "tmux ls|list-sessions|list-windows|list-panes|has-session|capture-pane": "<text>... job",
    "systemctl status|is-active|is-enabled|list-units|show|cat": "<text>... peek unsure",
    "launchctl list|print": "<text>... peek unsure",
    "psql|pg_dump|pg_isready|mysql|mariadb|mysqldump": f"{_DAEMON} <text>... -h,--host=url:net+client",
    "redis-cli|mongosh": f"{_DAEMON} client <text>... -h,--host=url:net",
    "sqlite3": "interpreter go <in> <text>... -separator=text -newline=text -nullvalue=text -cmd=text:run -init=in:run",
    "duckdb": "run interpreter",
    "docker|podman|docker-compose": f"{_DAEMON} interpreter -H,--host=url:net --context=text -f,--file=path",
    "docker|podman ps|images|logs|inspect|version|info|top|port|history|diff|stats": "<text>... peek unsure",
    "docker|podman rm|rmi": f"{_DAEMON} -f,--force -v,--volumes",
    "docker|podman pull|push|login|search": "net job <text>...",
    "docker|podman compose": f"{_DAEMON} -f,--file=path -p,--project-name=text --profile=text -v,--volumes",
    "docker|podman compose config|version": "<text>... unsure -o,--output=out",
    "docker|podman container|image|network|volume": _DAEMON,
    "docker|podman compose|container|image|network|volume ls|ps|logs|inspect": "<text>... peek unsure",
}


# Programs that talk to other machines.

_GH_TEXT = (
    "-t,--title=text -b,--body=text -F,--body-file=in -R,--repo=text -q,--jq=text --json=text -m,--message=text "
    "--notes=text --comment?text"
)
_SSH = "-p=text -P=text -i=in -l=text -o=text -F=in -J=url -L=text -R=text -D=text"

NETWORK_ROWS = {
    "curl": (
        "net <url>... --url=url -o,--output=out -O,--remote-name,--remote-name-all:write --output-dir=out "
        "-D,--dump-header=text --trace=out --trace-ascii=out --etag-save=out "
        "-c,--cookie-jar=out -K,--config=in:run -T,--upload-file=in -X,--request=text -H,--header=text -d,--data=text "
        "--data-raw=text --data-binary=text --data-urlencode=text --json=text -F,--form=text -u,--user=text "
        "-A,--user-agent=text -e,--referer=text -b,--cookie=text -w,--write-out=text -m,--max-time=text "
        "--connect-timeout=text --retry=text --retry-delay=text --retry-max-time=text -x,--proxy=url --noproxy=text "
        "-r,--range=text -C,--continue-at=text --cacert=in -E,--cert=in --key=in --resolve=text --connect-to=text "
        "--max-redirs=text --limit-rate=text --proto=text --oauth2-bearer=text --unix-socket=path:job "
        "-k,--insecure -L,--location -s,--silent -f,--fail -I,--head -G,--get -V:offline+unsure"
    ),
    "wget": (
        "net write <url>... -O,--output-document=path -o,--output-file=out -P,--directory-prefix=out "
        "-i=in -T,--timeout=text -t,--tries=text -U,--user-agent=text --header=text --post-data=text --post-file=in "
        "-e,--execute=text:run -l,--level=text -A,--accept=text"
    ),
    "http|https|xh": "net -d,--download:write -o,--output=out",
    "aria2c|yt-dlp": "net write",
    "lynx|w3m|grpcurl|websocat|wscat|ab|wrk|hey": "net",
    "ping|ping6|traceroute|mtr|host|nslookup|whois|telnet|ftp": "net <url> <text>... -c=text -W=text -w=text -i=text",
    "dig|nmap|socat": "net <text>...",
    "nc|ncat|netcat": "net <url> <text>... -w=text -p=text -q=text -e=text:run -c=sh:run -l:job+offline",
    "ssh|sftp|mosh": f"net run interpreter <url> <text>... {_SSH} -V:dry+offline",
    "scp": f"net write {_SSH}",
    "ssh-keyscan|ssh-copy-id": "net <url>... -t=text -p=text",
    "ssh-keygen|ssh-add|gpg": "run",
    "http.server": "job <text>...",
    "gh|glab": f"net <text>... {_GH_TEXT}",
    "gh|glab version|help|completion": "<text>... unsure",
    "gh api": (
        "net <text>... -X,--method=text -f,--raw-field=text -F,--field=text -H,--header=text -q,--jq=text --input=in"
    ),
    "gh pr|repo|issue|run|release|workflow|auth|config|alias": f"net <text>... {_GH_TEXT}",
    "gh pr checkout": "net config <text>...",
    "gh pr merge": f"net <text>... {_GH_TEXT} -d,--delete-branch:config",
    "gh repo clone|fork|sync": "net git <text>...",
    "gh run|release download": "net write <text>... -D,--dir=out",
    "gh config|alias get|list": "<text>... unsure",
    "aws|gcloud|gsutil|az|doctl|flyctl|fly|heroku|vercel|netlify|railway|firebase|rclone|twine|hf": "net run",
    "kubectl|oc|helm": "net run -n,--namespace=text --context=text --kubeconfig=in",
    "kubectl version": "net --client:offline+unsure",
    "kubectl config": "write",
    "kubectl config view|current-context|get-contexts|get-clusters": "<text>... unsure",
    "helm template|lint": "run",
    "terraform|tofu|pulumi|ansible|ansible-playbook": "net run",
    "terraform|tofu fmt|validate": "run",
    "terraform|tofu|helm version": "unsure",
    "claude|codex|gemini|aider": "net run interpreter <text>...",
    "apt|apt-get|aptitude|dnf|yum|apk|pacman|zypper|brew|snap|port": "net run <text>...",
    "apt|apt-cache list|show|search|policy|depends": "<text>... unsure",
    "apt-cache|dpkg-query": "<text>... unsure",
    "brew list|ls|config": "<text>... unsure",
    "dpkg": "run -l,--list:dry -L,--listfiles:dry -s,--status:dry -S,--search:dry --print-architecture:dry",
    "rpm": "run -q,--query:dry",
}
