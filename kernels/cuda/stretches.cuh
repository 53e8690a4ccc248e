// Shares out groups of any lengths, without the host knowing them.
//
// Listed group by group, the entries are cut into chunks of one length. A group that is no longer
// than a chunk goes to one team of threads. A longer one is left to the teams of the chunks that
// start within it, whose pieces a second launch merges. So no team has more than two chunks' work.
#pragma once

#include "combine.cuh"
#include "indices.cuh"

// These three are filled in by segments.py.
struct Grouping {
    const Index* offsets;
    Indices order;
    Index groups, entries, columns;
    Index chunk_bits;
};

// The grid's first `long_blocks` have teams of `long_lanes`, and the others of `lanes`. Each block
// comes in as many `copies` as it takes to cover the columns, `side` at a time.
struct Teams {
    Index side, copies, lanes, long_lanes, long_blocks;
};

struct SegmentLayout {
    Grouping grouping;
    Teams teams;
};

// A thread's place in such a grid. The teams of each kind count their tasks from 0.
struct Member : Team {
    bool is_long;
    Index task, column;

    __device__ explicit Member(const Teams& teams) {
        const unsigned block = blockIdx.x / unsigned(teams.copies);
        is_long = block < teams.long_blocks;
        side = teams.side;
        lanes = is_long ? teams.long_lanes : teams.lanes;
        lane = threadIdx.x >> (__ffs(side) - 1) & (lanes - 1);
        Index thread = (block - (is_long ? 0 : teams.long_blocks)) * BLOCK + threadIdx.x;
        task = thread >> (__ffs(side * lanes) - 1);
        column = (blockIdx.x - block * teams.copies) * side + (threadIdx.x & (side - 1));
    }
};

// A group's range of ranks. An entry's rank is its position once the list is sorted by group.
struct Group {
    Index number = 0, begin = 0, end = 0;

    Group() = default;
    __device__ Group(const Grouping& grouping, Index number)
        : number(number), begin(grouping.offsets[number]), end(grouping.offsets[number + 1]) {}

    // The one in which a chunk starts, or an empty one if there is no such chunk.
    __device__ static Group at_chunk(const Grouping& grouping, Index chunk) {
        Index rank = chunk << grouping.chunk_bits;
        if (rank >= grouping.entries) return {};
        return {grouping, group_at(rank, grouping.offsets, 0, grouping.groups)};
    }

    __device__ bool is_long(int chunk_bits) const { return end - begin > 1ll << chunk_bits; }
};

// The first chunk that starts at this rank or later.
__device__ inline Index chunk_from(Index rank, int chunk_bits) { return -(-rank >> chunk_bits); }

// The ranks that a team takes, in one column: a whole group, or a piece of a long one.
struct Stretch : Team {
    bool is_piece, exists;
    Index group, column, begin, end;
    Index first_slice;         // the segment's place among the results
    Index own_state, summary;  // where a piece leaves its state, and finds that of its segment

    __device__ explicit Stretch(const SegmentLayout& layout) {
        const Grouping& grouping = layout.grouping;
        const Member member(layout.teams);
        static_cast<Team&>(*this) = member;
        is_piece = member.is_long;
        column = member.column;

        const int bits = grouping.chunk_bits;
        const bool has_group = !is_piece && member.task < grouping.groups;
        const Group whole = is_piece    ? Group::at_chunk(grouping, member.task)
                            : has_group ? Group(grouping, member.task)
                                        : Group();
        exists = column < grouping.columns && (whole.is_long(bits) ? is_piece : has_group);
        const Index first_chunk = chunk_from(whole.begin, bits);
        begin = is_piece && member.task > first_chunk ? member.task << bits : whole.begin;
        end = !exists ? begin : is_piece ? min(whole.end, (member.task + 1) << bits) : whole.end;
        group = whole.number;
        first_slice = group * grouping.columns + column;
        own_state = member.task * grouping.columns + column;
        summary = first_chunk * grouping.columns + column;
    }

    __device__ bool has_slice(int) const { return exists; }
    __device__ Index piece(int) const { return own_state; }
    __device__ Index first_piece(int) const { return summary; }

    // Calls `visit(first rank, gap, present)` for the thread's share, COUNT ranks at a time. They
    // lie `gap` apart, so that neighbouring lanes take neighbouring ranks.
    template <int COUNT, typename Visit> __device__ void each_batch(Visit visit) const {
        const int length = end - begin, gap = (length + COUNT - 1) / COUNT;
        #pragma unroll 1
        for (int first = lane; first < gap; first += lanes) {
            unsigned present = 0;
            #pragma unroll
            for (int i = 0; i < COUNT; ++i) present |= unsigned(first + i * gap < length) << i;
            visit(begin + first, gap, present);
        }
    }
};

// The pieces of long groups. A small team merges those of a group that has up to FEW_PIECES, and a
// block those of one that has more. The task falls to the first team whose chunk is in the group.
struct SegmentPieces {
    static constexpr int FEW_PIECES = 32;  // mirrored in grids.py
    SegmentLayout layout;

    __device__ Merge merge() const {
        const Grouping& grouping = layout.grouping;
        const Member member(layout.teams);
        const int bits = grouping.chunk_bits, spacing = member.is_long ? FEW_PIECES : 1;
        const Index chunk = member.task * spacing;
        const Group group = Group::at_chunk(grouping, chunk);
        const Index first = chunk_from(group.begin, bits);
        const Index count = chunk_from(group.end, bits) - first;
        const bool is_ours = group.is_long(bits) && (count > FEW_PIECES) == member.is_long &&
                             chunk - first < spacing && member.column < grouping.columns;
        return {member, group.number * grouping.columns + member.column,
                first * grouping.columns + member.column, grouping.columns, is_ours ? count : 0};
    }
};
