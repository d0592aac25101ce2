// Which tile a persistent block works on next, found from the offsets on the device.
//
// Blocks 2i and 2i + 1 are partners, and take neighbouring tiles of one expert. Those mostly lie one above the other,
// and so need the same boxes of B, which Hopper then loads once for both. Every warp runs the schedule for itself.
#pragma once
#include "gemm/operands.cuh"

constexpr int TILE_ROWS = 2 * BOX, TALL_ROWS = 4 * BOX;

struct Tile {
  int expert;
  int m, m_end, n;  // where the results lie. A spare tile, which only keeps its partner company, has m_end = 0
  Span terms;       // what is summed over
  bool shares_b;

  int steps() const { return max(ceil_div(terms.end - terms.begin, BOX), 1); }
  int boxes(int most) const { return min(max(m_end - m + BOX - 1, 0) / BOX, most); }  // of A, that hold anything
  explicit operator bool() const { return expert >= 0; }
};

template <int ROWS = TILE_ROWS> inline int pairs_covering(Span m, int across) {
  return ceil_div(ceil_div(m.end - m.begin, ROWS) * across, 2);
}

// Goes down bands of tiles column by column, so that what runs at one time is near square and stays in the L2 cache.
// The last band takes the remainder, since a thin band would read all of B for little work.
template <int COLUMNS> inline Tile place(int expert, int pair, Span m, int across, Span terms) {
  constexpr u32 BAND = 12;
  const u32 down = ceil_div(m.end - m.begin, TILE_ROWS), last_band = max(down / BAND, 1u) - 1;
  const u32 band = min(2 * pair / (BAND * across), last_band), height = band < last_band ? BAND : down - band * BAND;
  const u32 within = 2 * pair - band * BAND * across;
  u32 row = within % height, column = within / height;
  const bool stacked = row + 1 < height;
  if (blockIdx.x % 2) row = stacked ? row + 1 : 0, column += !stacked;
  return {expert, m.begin + int(band * BAND + row) * TILE_ROWS, column < across ? m.end : 0, int(column) * COLUMNS,
          terms, stacked};
}

// Tall tiles share nothing, and go row by row, so that an expert's short last ones fall to all blocks alike.
template <int COLUMNS> inline Tile place_tall(int expert, int pair, Span m, int across, Span terms) {
  const u32 index = 2 * pair + blockIdx.x % 2;
  return {expert, m.begin + int(index / across) * TALL_ROWS, m.end, int(index % across) * COLUMNS, terms, false};
}

// For products whose result has a row for each routed row. Experts differ in how many tiles they have, so each lane
// keeps count for one of 32 experts, and a vote finds the owner of a tile.
template <int ROWS, int COLUMNS> struct RowSchedule {
  int pair = blockIdx.x / 2, first_expert = -32, pairs_through = 0;
  Span rows{};

  Tile next(const GemmParams& p) {
    const int across = ceil_div(p.n, COLUMNS);
    u32 reaching;
    while (!(reaching = __ballot_sync(WHOLE_WARP, pair < pairs_through))) {
      if (first_expert + 32 >= p.experts) return {-1};
      first_expert += 32;
      rows = first_expert + lane_id() < p.experts ? Span::of(p.offsets, first_expert + lane_id(), p.rows) : Span{};
      pairs_through = __shfl_sync(WHOLE_WARP, pairs_through, 31) + lane_scan(pairs_covering<ROWS>(rows, across));
    }
    const int owner = __ffs(reaching) - 1;
    const Span m = {__shfl_sync(WHOLE_WARP, rows.begin, owner), __shfl_sync(WHOLE_WARP, rows.end, owner)};
    const int within = pair - __shfl_sync(WHOLE_WARP, pairs_through, owner) + pairs_covering<ROWS>(m, across);
    pair += gridDim.x / 2;
    constexpr auto put = ROWS == TALL_ROWS ? place_tall<COLUMNS> : place<COLUMNS>;
    return put(first_expert + owner, within, m, across, {0, p.a.width});
  }
};

// For weight gradients. Experts have equally many tiles, but a tile takes as long as its expert has rows. Dealing
// them out busiest first, and back and forth over the blocks, evens that out with no atomic counter.
template <int COLUMNS> struct WeightSchedule {
  int round = 0;

  Tile next(const GemmParams& p) {
    const Span m = {0, p.a.width};
    const int across = ceil_div(p.n, COLUMNS), each = pairs_covering(m, across);
    const int seats = gridDim.x / 2, seat = blockIdx.x / 2;
    const u32 pair = round * seats + (round % 2 ? seats - 1 - seat : seat), rank = pair / each;
    if (rank >= p.experts * p.splits) return {-1};
    ++round;
    const int expert = p.busiest ? p.busiest[rank / p.splits] : rank / p.splits, split = rank % p.splits;
    const Span terms = Span::of(p.offsets, expert, p.rows).split(split, p.splits, BOX);
    return place<COLUMNS>(expert * p.splits + split, pair - rank * each, m, across, terms);
  }
};
