package sorting

import (
	"math/bits"
	"unsafe"

	"gokern/gokern/internal/cpu"
)

// fewKept are kept in order all along.
const fewKept = 24

// selectRow keeps the elements that beat the last of the best so far. Whenever they fill its room, it drops the rest.
func (s *sorter[K, I]) selectRow(p pass) {
	if p.kept <= fewKept {
		s.selectFew(p.length, s.items[:p.kept])
		return
	}
	room, x, row, keys := p.room(), s.x.Span, s.row, s.keys
	s.items = s.items[:room]
	var count int64
	var last K
	for lo, hi := range cpu.Steps(s.scope, p.length) {
		for i := lo; i < hi; i++ {
			if key := keys.of(*(*K)(x.At(row, i))); key < last || i < room {
				s.items[count] = item[K, I]{key, I(i)}
				if count++; count == room && room < p.length {
					count, last = p.kept, s.keepBest(count, p.kept)
				}
			}
		}
	}
	if count > 2*p.kept {
		s.keepBest(count, p.kept)
		count = p.kept
	}
	s.items, s.spare = s.items[:count], s.spare[:count]
	s.sortItems()
	for lo, hi := range cpu.Steps(s.scope, p.kept) {
		s.store(0, lo, hi)
	}
}

// selectFew is selectRow by insertion.
func (s *sorter[K, I]) selectFew(length int64, best []item[K, I]) {
	for lo := int64(0); lo < length; lo += cpu.StepElements {
		s.scope.Check()
		insertBest(best, s.keys, s.x.At(s.row, 0), s.x.Col, lo, min(lo+cpu.StepElements, length))
	}
	s.store(0, 0, int64(len(best)))
}

// insertBest takes the elements [lo, hi) of a row into the best of those before them.
func insertBest[K, I word](best []item[K, I], keys keys[K], row unsafe.Pointer, step, lo, hi int64) {
	last := int64(len(best) - 1)
	for i := lo; i < hi; i++ {
		if key := keys.of(*(*K)(unsafe.Add(row, i*step))); key < best[last].key || i <= last {
			end := min(i, last)
			for ; end > 0 && best[end-1].key > key; end-- {
				best[end] = best[end-1]
			}
			best[end] = item[K, I]{key, I(i)}
		}
	}
}

// keepBest moves the best of the first items to the front, with equal keys in their order, and returns the last one's key.
func (s *sorter[K, I]) keepBest(count, kept int64) K {
	items := s.items[:count]
	last, ties := s.rank(items, kept)
	at := 0
	for lo, hi := range cpu.Steps(s.scope, count) {
		for _, it := range items[lo:hi] {
			if items[at] = it; it.key < last {
				at++
			} else if it.key == last && ties > 0 {
				at, ties = at+1, ties-1
			}
		}
	}
	return last
}

// rank finds the greatest key of the best few items, and how many of those have it. It narrows them down by the first eight
// bits in which they differ.
func (s *sorter[K, I]) rank(items []item[K, I], few int64) (last K, ties int64) {
	counts, spare := &s.counts[0], s.spare
	for ; ; items = spare {
		var differing K
		for lo, hi := range cpu.Steps(s.scope, len(items)) {
			for _, it := range items[lo:hi] {
				differing |= it.key ^ items[0].key
			}
		}
		if differing == 0 {
			return items[0].key, few
		}
		shift, digit := max(bits.Len64(uint64(differing))-8, 0)&63, uint8(0)
		clear(counts[:])
		for lo, hi := range cpu.Steps(s.scope, len(items)) {
			for _, it := range items[lo:hi] {
				counts[uint8(uint64(it.key)>>shift)]++
			}
		}
		for ; counts[digit] < few; digit++ {
			few -= counts[digit]
		}
		spare = spare[:0]
		for lo, hi := range cpu.Steps(s.scope, len(items)) {
			for _, it := range items[lo:hi] {
				if uint8(uint64(it.key)>>shift) == digit {
					spare = append(spare, it)
				}
			}
		}
	}
}
