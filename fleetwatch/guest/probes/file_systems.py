"""Tell a local disk from a shared file system, in awk on the guest."""

# Any other type may be shared: there are more of those than can be listed.
_LOCAL = "ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|jfs|tmpfs|ramfs|rootfs|overlay|vfat|exfat|ntfs3"

# The path must hold no link. The deepest mount above it counts, and the latest of those.
AWK = rf"""
function is_under(path, mount) {{ return mount == "/" || index(path "/", mount "/") == 1 }}
function file_system(path,    root, table, row, field, inside, deepest, type) {{
    root = ENVIRON["root"]; table = root "/proc/mounts"
    inside = root != "" && is_under(path, root) ? substr(path, length(root) + 1) : path
    while ((getline row <table) > 0) {{
        split(row, field, " "); gsub(/\\040/, " ", field[2])
        if (!is_under(path, field[2]) && !is_under(inside, field[2])) continue
        if (length(field[2]) >= deepest + 0) {{ deepest = length(field[2]); type = field[3] }}
    }}
    close(table)
    return type == "" ? "unknown" : type
}}
function is_on_a_local_disk(path) {{ return file_system(path) ~ /^({_LOCAL})$/ }}
"""
