"""What a size implies. Only sizes with several GPUs are listed: one of them is easy to miss."""

import re

_SEVERAL = {
    2: r"standard_(nc12s_v3|nc48ads_a100_v4|nc80adis_h100_v5|nv72ads_a10_v5)",
    4: r"standard_(nc24r?s_v3|nc64as_t4_v3|nc96ads_a100_v4)"
    r"|g4dn\.12xlarge|(g5|g6|g6e)\.(12|24)xlarge|p3\.8xlarge",
    8: r"standard_nd(40rs_v2|96asr_v4|96amsr_a100_v4|96isr_h[12]00_v5)"
    r"|g4dn\.metal|(g5|g6|g6e|p5|p5e|p5en|p6-b200)\.48xlarge"
    r"|p3\.16xlarge|(p3dn|p4d|p4de)\.24xlarge",
}


def gpus_of(size: str) -> int | None:
    return next((n for n, sizes in _SEVERAL.items() if re.fullmatch(sizes, size.lower())), None)


def is_bare_metal(size: str) -> bool:
    return ".metal" in size
