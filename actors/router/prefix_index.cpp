// Each block is written once, to the open page of the first worker that stores it, so a sequence's blocks mostly lie
// side by side. An operation finds one block through the table and compares its way along the page from there. No
// position is ever inferred from the chaining of the hashes, so the order of events bears on speed alone.
#include "actors/router/prefix_index.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>
#include <vector>

#include "actors/router/index/address_table.hpp"
#include "actors/router/index/block_page.hpp"
#include "actors/router/index/prefix_walk.hpp"
#include "base/status.hpp"

namespace dynamo {
namespace {

using address = address_table::address;
using block_list = std::span<const block_hash>;
using page_id = std::uint32_t;

constexpr page_id no_page = address_table::nowhere / block_page::capacity;

address address_of(page_id page, std::uint32_t offset) {
  return page * block_page::capacity + offset;
}

std::uint32_t holder_of(prefix_index::slot worker, prefix_index::tier level) {
  return static_cast<std::uint32_t>(level) * tier_stride + worker;
}

/// Leading blocks of a list that lie side by side in one run, forwards or backwards.
struct stretch {
  page_id page = no_page;
  std::size_t run = 0;
  std::uint32_t begin = 0;
  std::uint32_t end = 0;

  std::uint32_t size() const { return end - begin; }
};

/// `stored` is seldom in the CPU's cache, and too short for the CPU to start fetching ahead in time.
std::size_t common_length(block_list asked, block_list stored) {
  constexpr std::size_t line = 64 / sizeof(block_hash);
  const auto most = std::min(asked.size(), stored.size());
  if (most == 0 || asked.front() != stored.front())
    return 0;
  for (auto at = line; at < most; at += line)
    __builtin_prefetch(&stored[at]);
  std::size_t length = 0;
  for (constexpr std::size_t step = 32; length + step <= most; length += step) {
    if (std::memcmp(&asked[length], &stored[length], step * sizeof(block_hash)) != 0)
      break;
  }
  while (length < most && asked[length] == stored[length])
    ++length;
  return length;
}

/// Keeps the table's entries for the next few blocks of a list on their way into the cache.
class lookahead {
public:
  lookahead(const address_table& table, block_list blocks) : table_{table}, blocks_{blocks} {}

  void reach(std::size_t position) {
    const auto end = std::min(blocks_.size(), position + distance);
    for (next_ = std::max(next_, position); next_ < end; ++next_)
      table_.prefetch(blocks_[next_]);
  }

private:
  static constexpr std::size_t distance = 32;

  const address_table& table_;
  block_list blocks_;
  std::size_t next_ = 0;
};

}  // namespace

struct prefix_index::state {
  /// Who appends to a page: 0 for the survivors of sparse pages, and else a worker plus 1.
  using writer = std::size_t;
  static constexpr writer survivors = 0;

  struct owned_page : block_page {
    writer owner = survivors;
  };

  address_table table;
  std::vector<owned_page> pages;
  std::vector<page_id> free_pages;
  std::vector<page_id> open_pages;  // By writer.
  std::vector<page_id> thinned;     // Pages that may have become sparse since the last `tidy`.
  tier deepest = tier::device;      // That has ever had a block.

  const block_hash& block_at(address where) const {
    return pages[where / block_page::capacity].blocks()[where % block_page::capacity];
  }

  address find(const block_hash& block) const {
    return table.find(block, [this](address where) -> const block_hash& { return block_at(where); });
  }

  const worker_set& holders_of(const stretch& found) const { return pages[found.page].runs()[found.run].holders; }

  /// The first of `blocks` is at `where`.
  stretch extend(address where, block_list blocks) const {
    const page_id page = where / block_page::capacity;
    const std::uint32_t offset = where % block_page::capacity;
    const auto run = pages[page].run_at(offset);
    const auto& bounds = pages[page].runs()[run];
    const auto stored = pages[page].blocks().subspan(bounds.begin, bounds.end - bounds.begin);
    const auto here = stored.begin() + (offset - bounds.begin);
    const auto rest = blocks.subspan(1);
    const block_list later{here + 1, stored.end()};
    // If the list follows the run to its end, this is the next probe.
    if (later.size() < rest.size())
      table.prefetch(rest[later.size()]);
    const auto ahead = common_length(rest, later);
    if (ahead > 0)
      return {page, run, offset, offset + 1 + static_cast<std::uint32_t>(ahead)};
    const auto behind =
        std::mismatch(rest.begin(), rest.end(), std::reverse_iterator{here}, stored.rend()).first - rest.begin();
    return {page, run, offset - static_cast<std::uint32_t>(behind), offset + 1};
  }

  /// Spares a probe of the table if `block` starts the run that follows `last`.
  address find_after(const stretch& last, const block_hash& block) const {
    const auto& page = pages[last.page];
    const bool follows = last.run + 1 < page.runs().size() && page.runs()[last.run + 1].begin == last.end &&
                         page.blocks()[last.end] == block && !page.runs()[last.run + 1].holders.empty();
    return follows ? address_of(last.page, last.end) : find(block);
  }

  /// A page with room for the writer. It may move the others in memory.
  page_id open_page(writer owner) {
    if (owner >= open_pages.size())
      open_pages.resize(owner + 1, no_page);
    auto& id = open_pages[owner];
    if (id != no_page && pages[id].size() < block_page::capacity)
      return id;
    if (free_pages.empty()) {
      DYNAMO_ASSERT(pages.size() < no_page);
      id = static_cast<page_id>(pages.size());
      pages.emplace_back();
    } else {
      id = free_pages.back();
      free_pages.pop_back();
    }
    pages[id].owner = owner;
    return id;
  }

  /// Adds the block at `next`, which is new, and the new ones after it that fit in the page. Returns where it stopped.
  std::size_t append(std::uint32_t holder, block_list blocks, std::size_t next, lookahead& ahead) {
    const auto id = open_page(writer{holder % tier_stride} + 1);
    auto& page = pages[id];
    const auto end = std::min(blocks.size(), next + (block_page::capacity - page.size()));
    page.open_run(worker_set{holder}, end - next);
    do {
      table.insert(blocks[next], address_of(id, page.size()));
      page.push(blocks[next]);
      ahead.reach(++next);
    } while (next < end && find(blocks[next]) == address_table::nowhere);
    return next;
  }

  /// Calls `visit` with each block of a part of a page and its offset, with the table's entry for it at hand.
  template <class Visitor>
  void visit_entries(const block_page& page, std::uint32_t begin, std::uint32_t end, const Visitor& visit) {
    lookahead ahead{table, page.blocks().first(end)};
    for (auto offset = begin; offset < end; ++offset) {
      ahead.reach(offset);
      visit(page.blocks()[offset], offset);
    }
  }

  /// For one that holds the blocks.
  void drop(std::uint32_t holder, const stretch& found) {
    auto& page = pages[found.page];
    if (!page.flip(found.run, found.begin, found.end, holder))
      return;
    visit_entries(page, found.begin, found.end, [&](const block_hash& block, std::uint32_t offset) {
      table.erase(block, address_of(found.page, offset));
    });
    if (is_sparse(page) && (thinned.empty() || thinned.back() != found.page))
      thinned.push_back(found.page);
  }

  void drop_all(std::uint32_t holder) {
    for (page_id id = 0; id < pages.size(); ++id) {
      const auto& page = pages[id];
      for (std::uint32_t offset = 0; offset < page.size();) {
        const auto index = page.run_at(offset);
        const auto& run = page.runs()[index];
        offset = run.end;
        if (run.holders.contains(holder))
          drop(holder, {id, index, run.begin, run.end});
      }
    }
  }

  static bool is_sparse(const block_page& page) { return page.live() * 4 < page.size(); }

  /// Moves a page's live blocks to the survivors' page, in their order, and frees it.
  void evacuate(page_id id) {
    const auto old = std::exchange(pages[id], {});
    if (open_pages[old.owner] == id)
      open_pages[old.owner] = no_page;
    for (const auto& run : old.runs()) {
      for (auto begin = run.begin; begin < run.end && !run.holders.empty();) {
        const auto target = open_page(survivors);
        auto& page = pages[target];
        const auto end = std::min(run.end, begin + (block_page::capacity - page.size()));
        page.open_run(run.holders, end - begin);
        visit_entries(old, begin, end, [&](const block_hash& block, std::uint32_t offset) {
          table.move(block, address_of(id, offset), address_of(target, page.size()));
          page.push(block);
        });
        begin = end;
      }
    }
    free_pages.push_back(id);
  }

  /// Closes the gaps that free pages leave in `pages`.
  void renumber() {
    page_id next = 0;
    for (page_id id = 0; id < pages.size(); ++id) {
      auto& page = pages[id];
      if (page.size() == 0)
        continue;
      for (const auto& run : page.runs()) {
        if (run.holders.empty())
          continue;
        visit_entries(page, run.begin, run.end, [&](const block_hash& block, std::uint32_t offset) {
          table.move(block, address_of(id, offset), address_of(next, offset));
        });
      }
      if (open_pages[page.owner] == id)
        open_pages[page.owner] = next;
      std::swap(pages[next++], page);
    }
    pages.resize(next);
    pages.shrink_to_fit();
    free_pages = std::vector<page_id>{};
  }

  /// Each step runs once three quarters of something are unused, so removals have paid for it.
  void tidy() {
    for (const auto id : std::exchange(thinned, {})) {
      if (is_sparse(pages[id]))
        evacuate(id);
    }
    if (free_pages.size() > 16 + pages.size() * 3 / 4)
      renumber();
    table.trim();
  }
};

prefix_index::prefix_index() : state_{std::make_unique<state>()} {}
prefix_index::prefix_index(prefix_index&&) noexcept = default;
prefix_index& prefix_index::operator=(prefix_index&&) noexcept = default;
prefix_index::~prefix_index() = default;

void prefix_index::store(slot worker, block_list blocks, tier level) {
  const auto holder = holder_of(worker, level);
  state_->deepest = std::max(state_->deepest, level);
  lookahead ahead{state_->table, blocks};
  for (std::size_t next = 0; next < blocks.size();) {
    ahead.reach(next);
    const auto where = state_->find(blocks[next]);
    if (where == address_table::nowhere) {
      next = state_->append(holder, blocks, next, ahead);
      continue;
    }
    const auto found = state_->extend(where, blocks.subspan(next));
    if (!state_->holders_of(found).contains(holder))
      state_->pages[found.page].flip(found.run, found.begin, found.end, holder);
    next += found.size();
  }
}

void prefix_index::remove(slot worker, block_list blocks, tier level) {
  const auto holder = holder_of(worker, level);
  lookahead ahead{state_->table, blocks};
  for (std::size_t next = 0; next < blocks.size();) {
    ahead.reach(next);
    const auto where = state_->find(blocks[next]);
    if (where == address_table::nowhere) {
      ++next;
      continue;
    }
    const auto found = state_->extend(where, blocks.subspan(next));
    if (state_->holders_of(found).contains(holder))
      state_->drop(holder, found);
    next += found.size();
  }
  state_->tidy();
}

void prefix_index::clear(slot worker) {
  for (const auto level : {tier::device, tier::host, tier::disk})
    if (level <= state_->deepest)
      state_->drop_all(holder_of(worker, level));
  state_->tidy();
}

void prefix_index::match(block_list chain, std::span<holding> holdings) const {
  if (!holdings.empty())
    std::memset(static_cast<void*>(holdings.data()), 0, holdings.size_bytes());
  auto where = chain.empty() ? address_table::nowhere : state_->find(chain.front());
  if (where == address_table::nowhere)
    return;
  lookahead ahead{state_->table, chain};
  auto found = state_->extend(where, chain);
  prefix_walk walk{state_->holders_of(found), holdings};
  std::uint32_t depth = 0;
  while (true) {
    walk.step(state_->holders_of(found), depth);
    depth += found.size();
    if (depth == chain.size() || walk.has_ended())
      break;
    // Blocks that were stored one by one lie apart, and the next ones are likely to as well.
    if (found.size() == 1)
      ahead.reach(depth);
    where = state_->find_after(found, chain[depth]);
    if (where == address_table::nowhere)
      break;
    found = state_->extend(where, chain.subspan(depth));
  }
  walk.step({}, depth);
}

std::size_t prefix_index::size() const {
  return state_->table.size();
}

std::size_t prefix_index::memory_bytes() const {
  auto bytes = state_->table.heap_bytes() + state_->pages.capacity() * sizeof(state::owned_page) +
               (state_->free_pages.capacity() + state_->open_pages.capacity()) * sizeof(page_id);
  for (const auto& page : state_->pages)
    bytes += page.heap_bytes();
  return bytes;
}

}  // namespace dynamo
