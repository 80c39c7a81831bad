package scan

import (
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// coresPerBand is how many it takes for a band to be done sooner by summing each tile twice, side by side.
const coresPerBand = 3

// leastSideBySide rows fill enough of a vector to be summed together.
const leastSideBySide = 16

func (j job) onCPU(m ops.Memory) error {
	return cumsumCPU(m.Array(j.out), m.Array(j.x), j.axis, j.exclusive)
}

func cumsumCPU(out, x cpu.Array, axis int, exclusive bool) error {
	bands := cpu.NewBands(axis, x, out)
	if x.Type.IsFloat() {
		return pass[float64]{bands, exclusive}.run()
	}
	return pass[int64]{bands, exclusive}.run()
}

type wide interface{ int64 | float64 }

// pass is one call. A result is its tile's own running sum plus a carry, which is the sum of the earlier tiles' totals.
type pass[T wide] struct {
	*cpu.Bands
	exclusive bool
}

// worker is one goroutine's memory.
type worker[T wide] struct {
	converter     cpu.Converter[T]
	run           [cpu.BandTileElements + cpu.BandRows]T
	carries, sums [cpu.BandRows]T
}

var workers sync.Pool

func (p pass[T]) run() error {
	if p.Tiles > 1 && p.Count*coresPerBand <= cpu.Workers() {
		return p.reduceThenScan()
	}
	return cpu.Each(p.Scope(), &workers, p.Count, p.Grain(p.Tiles), func(w *worker[T], band int64) {
		clear(w.carries[:p.Height])
		for tile := range p.Tiles {
			p.scan(w, w.carries[:], band, tile, true)
		}
	})
}

// reduceThenScan serves bands that are too few to occupy the cores, with the same bits.
func (p pass[T]) reduceThenScan() error {
	carries := cpu.Make[T](p.Scope(), p.Count*p.Tiles*p.Height)
	everyTile := func(write bool) error {
		return cpu.Each(p.Scope(), &workers, p.Count*p.Tiles, p.Grain(1), func(w *worker[T], task int64) {
			p.scan(w, carries[task*p.Height:], task/p.Tiles, task%p.Tiles, write)
		})
	}
	if err := everyTile(false); err != nil {
		return err
	}
	for band := range p.Count {
		for row := range p.Height {
			p.Scope().Check()
			var carry T
			for tile := range p.Tiles {
				total := &carries[(band*p.Tiles+tile)*p.Height+row]
				*total, carry = carry, carry+*total
			}
		}
	}
	return everyTile(true)
}

// scan adds the total of each row of a tile to its carry. It may write the tile's results too.
func (p pass[T]) scan(w *worker[T], carries []T, band, tile int64, write bool) {
	parts := p.Tile(band, tile)
	x := parts[0]
	if (p.Transposed || x.Cols == 1) && x.Rows >= leastSideBySide {
		if results := p.scanSideBySide(w, carries[:x.Rows], x.Transposed()); write {
			w.converter.Store(parts[1].Transposed(), results)
		}
		return
	}
	switch out := parts[1]; {
	case write && out.Type == x.Type && x.Type == tensor.Float32:
		scanRows[float32](out.Span, x.Span, x.Cols, carries[:x.Rows], p.exclusive)
	case write && out.Type == x.Type && x.Type == vec.TypeOf[T]():
		scanRows[T](out.Span, x.Span, x.Cols, carries[:x.Rows], p.exclusive)
	default:
		const size = 8
		run := cpu.Span{Data: unsafe.Pointer(&w.converter.Load(w.run[:], x)[0]), Row: x.Cols * size, Col: size}
		if scanRows[T](run, run, x.Cols, carries[:x.Rows], p.exclusive); write {
			w.converter.Store(out, w.run[:])
		}
	}
}

// scanRows takes rows of S, one for each carry, where they lie.
func scanRows[S vec.Number, T wide](out, x cpu.Span, cols int64, carries []T, exclusive bool) {
	size := int64(unsafe.Sizeof(S(0)))
	if count := len(carries) * int(cols); !exclusive && x.Col == size && x.Row == cols*size && out.Col == size && out.Row == x.Row {
		scanDense(vec.View[S](out.Data, count), vec.View[S](x.Data, count), int(cols), carries)
		return
	}
	for row, carry := range carries {
		carries[row] = scanRow[S](out.At(int64(row), 0), x.At(int64(row), 0), out.Col, x.Col, cols, carry, exclusive)
	}
}

// scanDense is scanRows for rows that follow one another, which may be too short for a call each.
//
//go:noinline
func scanDense[S vec.Number, T wide](results, terms []S, cols int, carries []T) {
	i, results := 0, results[:len(terms)]
	for row, carry := range carries {
		var sum T
		for end := i + cols; i < end; i++ {
			sum += T(terms[i])
			results[i] = S(carry + sum)
		}
		carries[row] = carry + sum
	}
}

// scanRow returns the next carry. As a function of its own, it keeps its numbers in registers.
//
//go:noinline
func scanRow[S vec.Number, T wide](results, terms unsafe.Pointer, resultStep, termStep, count int64, carry T, exclusive bool) T {
	var sum T
	if exclusive {
		for i := range count {
			term := T(*(*S)(unsafe.Add(terms, i*termStep)))
			*(*S)(unsafe.Add(results, i*resultStep)) = S(carry + sum)
			sum += term
		}
		return carry + sum
	}
	for i := range count {
		sum += T(*(*S)(unsafe.Add(terms, i*termStep)))
		*(*S)(unsafe.Add(results, i*resultStep)) = S(carry + sum)
	}
	return carry + sum
}

// scanSideBySide does the same sums for all rows at once. It takes and returns their transpose.
func (p pass[T]) scanSideBySide(w *worker[T], carries []T, x cpu.Matrix) []T {
	run, sums := w.converter.Read(w.run[len(carries):], x), w.sums[:len(carries)]
	clear(sums)
	copy(w.run[:], carries) // an exclusive sum's results are the same, one line later
	for at := 0; at < len(run); at += len(sums) {
		vec.Add(sums, sums, run[at:])
		vec.Add(w.run[len(sums)+at:][:len(sums)], carries, sums)
	}
	if copy(carries, w.run[len(run):]); p.exclusive {
		return w.run[:]
	}
	return w.run[len(sums):]
}
