"""Builtins, wrappers, processes and the machine."""

_DAEMON = "job run"

ROWS = {
    # Builtins. What they do to the shell's own state is in builtins.py.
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
    "psql|pg_dump|pg_isready|mysql|mariadb|mysqldump|redis-cli|mongosh": f"{_DAEMON} <text>... -h,--host=url:net",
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
