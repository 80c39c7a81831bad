package sorting

import (
	"math"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// minChunk is the fewest elements of a row that are worth a core of their own.
const minChunk = 1 << 16

func (j job) onCPU(m ops.Memory) error {
	var indices cpu.Array
	if j.indices.Type != tensor.Invalid {
		indices = m.Array(j.indices)
	}
	return sortCPU(m.Array(j.values), indices, m.Array(j.x), j.axis, j.descending)
}

func sortCPU(values, indices, x cpu.Array, axis int, descending bool) error {
	kept := values.Shape[axis]
	if kept < x.Shape[axis] {
		values.Shape, indices.Shape = x.Shape, x.Shape // for the bands, which take only the rows' starts and steps
	}
	p := pass{cpu.NewBands(axis, x, values, indices), x.Type, x.Shape[axis], kept, descending}
	switch x.Type.Size() {
	case 1:
		return sortBits[uint8](p)
	case 2:
		return sortBits[uint16](p)
	case 4:
		return sortBits[uint32](p)
	}
	return sortBits[uint64](p)
}

// pass is one call. Its bands are of x, the values and the indices, and their rows are taken whole.
type pass struct {
	bands      *cpu.Bands
	dtype      tensor.DType
	length     int64
	kept       int64 // of a sorted row
	descending bool
}

func sortBits[K word](p pass) error {
	if p.length > math.MaxUint32 {
		return sortRows[K, uint64](p)
	}
	return sortRows[K, uint32](p)
}

// sortRows gives each core rows of its own or, if they are few and long, a chunk of each row in turn.
func sortRows[K, I word](p pass) error {
	cores, chunks, grain := cpu.Workers(), int64(1), p.bands.Grain(p.bands.Tiles)/4
	if p.kept == p.length && p.length >= 2*minChunk && p.bands.Count < 2*cores {
		chunks, grain = min(cores, p.length/minChunk), p.bands.Count
	}
	bytes := 2 * p.room() * int64(unsafe.Sizeof(item[K, I]{}))
	sorterFor := func() *sorter[K, I] { return newSorter[K, I](p, chunks) }
	_, err := cpu.ParallelIn(bytes, p.bands.Count, grain, sorterFor, func(s *sorter[K, I], lo, hi int64) {
		for band := lo; band < hi; band++ {
			parts := p.bands.Tile(band, 0)
			for row := range parts[0].Rows {
				s.x, s.values, s.indices, s.row = parts[0], parts[1], parts[2], row
				if p.kept < p.length {
					s.selectRow(p)
				} else {
					s.sortRow()
				}
			}
		}
	})
	return err
}

// sortRow sorts the keys with their places, and then fetches the values, which so keep their bits.
func (s *sorter[K, I]) sortRow() {
	s.eachChunk(s.steps.load)
	s.sortItems()
	s.eachChunk(s.steps.store)
}

// room returns how many items a sorter holds.
func (p pass) room() int64 { return min(p.length, 2*p.kept+insertedPerByte) }

func (s *sorter[K, I]) load(_, lo, hi int64) {
	x, row, keys, items := s.x.Span, s.row, s.keys, s.items
	for i := lo; i < hi; i++ {
		items[i] = item[K, I]{keys.of(*(*K)(x.At(row, i))), I(i)}
	}
	if len(items) > cpu.StepElements {
		clear(s.spare[lo:hi]) // or one step of a scatter would wait for 256 huge pages, with no check between
	}
}

func (s *sorter[K, I]) store(_, lo, hi int64) {
	x, values, indices, row, items := s.x.Span, s.values.Span, s.indices.Span, s.row, s.items
	for i := lo; i < hi; i++ {
		*(*K)(values.At(row, i)) = *(*K)(x.At(row, int64(items[i].place)))
	}
	for i := lo; i < hi && indices.Data != nil; i++ {
		*(*int64)(indices.At(row, i)) = int64(items[i].place)
	}
}
