"""Predict an optimiser step on 8 to 512 GPUs from sizes and rates. This is arithmetic: it measures nothing."""

import argparse

NODE = 8  # GPUs
LAYERS, HIDDEN, INTERMEDIATE, DENSE = 16, 2048, 8192, 0.43e9  # Llama 3.2 1B; DENSE is its parameters outside the MLPs
EXPERT = 3 * HIDDEN * INTERMEDIATE
LAYOUTS = [(8, 8), (32, 8), (32, 32), (128, 8), (128, 32), (512, 8), (512, 32)]  # GPUs, and expert_parallel_size


def row(gpus: int, ep: int, args: argparse.Namespace) -> str:
    dp, tokens = gpus // ep, args.tokens * args.micro_batches
    held = (LAYERS * args.experts * EXPERT + DENSE) / ep
    experts = 6 * tokens * LAYERS * args.top_k * EXPERT / args.flops
    compute = experts + 6 * tokens * DENSE / args.flops

    # A row of 16-bit numbers travels out and back, in both passes. The two kinds of link work at the same time.
    row_bytes = 4 * tokens * LAYERS * args.top_k * 2 * HIDDEN
    exchange = row_bytes * max((NODE - 1) / ep / args.within, (ep - NODE) / ep / args.between)
    # With a group for each node, one group's share of the shorter of the two stays exposed.
    scheduled = max(exchange, experts) + min(exchange, experts) * NODE / ep - experts

    # Float32 throughout. Each micro-batch gathers the dense weights twice, and each step reduces every gradient once.
    within_group = 4 * DENSE * (2 * args.micro_batches + 1) * (ep - 1) / ep
    between_replicas = 4 * held * 2 * (dp - 1) / dp
    weights = within_group / (args.within if ep <= NODE else args.between) + between_replicas / args.between

    times = " | ".join(f"{1e3 * seconds:.0f}" for seconds in (compute, exchange, weights))
    shares = " | ".join(f"{compute / (compute + exposed + weights):.0%}" for exposed in (exchange, scheduled))
    return f"| {gpus} | {dp} × {ep} | {16 * held / 2**30:.0f} | {times} | {shares} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--top_k", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=16384, help="in one GPU's micro-batch")
    parser.add_argument("--micro_batches", type=int, default=4, help="in a step")
    parser.add_argument("--flops", type=float, default=500e12, help="that a GPU sustains, a second")
    parser.add_argument("--within", type=float, default=300e9, help="bytes a second from a GPU within its node")
    parser.add_argument("--between", type=float, default=40e9, help="bytes a second from a GPU to other nodes")
    args = parser.parse_args()
    print(
        "| GPUs | dp × ep | State, GiB | Compute, ms | Tokens, ms | Weights, ms | Computing, plain | `group_size=8` |"
    )
    print("|---" * 8 + "|")
    for gpus, ep in LAYOUTS:
        print(row(gpus, ep, args))


if __name__ == "__main__":
    main()
