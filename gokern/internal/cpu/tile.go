package cpu

import (
	"cmp"
	"slices"
	"unsafe"

	"gokern/gokern/internal/tensor"
)

// MaxInputs is the most inputs that one pass may read.
const MaxInputs = 6

const (
	tileElements   = 2048    // a few float32 buffers of this length fit the first-level cache
	shortRow       = 256     // a shorter row does not repay the cost of a tile of its own
	tinyTile       = 192     // nor does a smaller tile repay being transposed
	transposedRows = 32      // enough to use whole cache lines of a transposed operand
	grainElements  = 1 << 17 // streaming fewer takes about as long as waking a thread
)

// Span is one array's part of a [Tile].
type Span struct {
	Data     unsafe.Pointer
	Row, Col int64 // the strides in bytes from row to row and from column to column
}

// At returns the address of an element.
func (s Span) At(row, col int64) unsafe.Pointer { return unsafe.Add(s.Data, row*s.Row+col*s.Col) }

// Tile is a rectangle of indices, and where each array keeps it.
type Tile struct {
	Rows, Cols int64
	Spans      [1 + MaxInputs]Span // the output's, then the inputs'
}

// EachTile calls body, on all cores, with tiles that together cover out once. The inputs broadcast
// to out's shape. It is for operations that read memory in their own way; most want [Map].
func EachTile(out Array, in []Array, body func(Tile)) error {
	g := newGrid(out, in)
	return g.parallel(func(lo, hi int64) {
		var tile Tile
		for i := lo; i < hi; i++ {
			g.locate(i, &tile)
			body(tile)
		}
	})
}

// loop is one axis of a walk, taken in steps of a tile's extent along it.
type loop struct {
	size, extent, steps int64
	strides             [1 + MaxInputs]int64
}

func (l *loop) cut(extent int64) {
	l.extent = min(extent, l.size)
	l.steps = (l.size + l.extent - 1) / l.extent
}

// grid numbers the tiles of some arrays in the order of memory. A tile's columns run along the
// innermost loop, and its rows along at most one other.
type grid struct {
	scope      *Scope
	data       []unsafe.Pointer
	loops      []loop
	rowLoop    int  // or -1
	transposed bool // some array is closer packed along the rows than along the columns

	// Room for the usual case, which then costs one allocation.
	dataRoom [1 + MaxInputs]unsafe.Pointer
	loopRoom [2]loop
}

func newGrid(out Array, in []Array) *grid {
	g := &grid{scope: out.Scope, rowLoop: -1}
	g.data, g.loops = append(g.dataRoom[:0], out.Data), g.loopRoom[:0]
	for _, x := range in {
		g.data, g.scope = append(g.data, x.Data), cmp.Or(g.scope, x.Scope)
	}
	if flat, ok := flatLoop(out, in); ok {
		g.loops = append(g.loops, flat)
	} else {
		g.addWalk(out, in)
	}
	g.shapeTiles()
	return g
}

// flatLoop recognises row-major arrays and scalars, for which planning a walk would take longer than
// a small operation itself.
func flatLoop(out Array, in []Array) (flat loop, ok bool) {
	flat.size, flat.strides[0] = out.Count(), out.Type.Size()
	for i, x := range in {
		count := x.Count()
		if count == 1 {
			continue
		}
		if count != flat.size || !isRowMajor(x) {
			return flat, false
		}
		flat.strides[1+i] = x.Type.Size()
	}
	return flat, isRowMajor(out)
}

func isRowMajor(a Array) bool {
	return tensor.Walk{Shape: a.Shape, Strides: [][]int64{a.Strides}}.Sequential(0, a.Type.Size())
}

func (g *grid) addWalk(out Array, in []Array) {
	layouts := append(make([]tensor.Layout, 0, 1+MaxInputs), out.Layout)
	for _, x := range in {
		if !slices.Equal(x.Shape, out.Shape) {
			x.Layout = x.BroadcastTo(out.Shape)
		}
		layouts = append(layouts, x.Layout)
	}
	walk := tensor.NewWalk(layouts...)
	for axis, size := range walk.Shape {
		l := loop{size: size, extent: 1, steps: size}
		for array, strides := range walk.Strides {
			l.strides[array] = strides[axis]
		}
		g.loops = append(g.loops, l)
	}
}

func (g *grid) inner() *loop { return &g.loops[len(g.loops)-1] }

func (g *grid) shapeTiles() {
	cols := g.inner()
	cols.cut(tileElements)
	if g.rowLoop = g.transposedLoop(); g.rowLoop >= 0 {
		g.transposed = true
		cols.cut(tileElements / min(transposedRows, g.loops[g.rowLoop].size))
	} else if cols.size < shortRow {
		g.rowLoop = g.longLoop()
	}
	if g.rowLoop >= 0 {
		g.loops[g.rowLoop].cut(tileElements / cols.extent)
	}
}

// transposedLoop returns the outer loop along which a transposed array is closest packed, or -1.
// Tiles that would be tiny are not worth it, unless no other loop is to be had.
func (g *grid) transposedLoop() int {
	for array := range g.data {
		best, least := -1, abs(g.inner().strides[array])
		for i := range len(g.loops) - 1 {
			if stride := abs(g.loops[i].strides[array]); stride != 0 && stride < least {
				best, least = i, stride
			}
		}
		if best >= 0 && (len(g.loops) == 2 || g.loops[best].size*g.inner().size >= tinyTile) {
			return best
		}
	}
	return -1
}

// longLoop returns the innermost of the outer loops that makes a tile of useful size, or failing
// that the longest, or -1 if there are none.
func (g *grid) longLoop() int {
	best := len(g.loops) - 2
	for i := best - 1; i >= 0 && g.loops[best].size*g.inner().size < shortRow; i-- {
		if g.loops[i].size > g.loops[best].size {
			best = i
		}
	}
	return best
}

// count returns the number of tiles.
func (g *grid) count() int64 {
	n := int64(1)
	for i := range g.loops {
		n *= g.loops[i].steps
	}
	return n
}

// parallel shares the tiles' numbers among the cores.
func (g *grid) parallel(body func(lo, hi int64)) error {
	elements := g.inner().extent
	if g.rowLoop >= 0 {
		elements *= g.loops[g.rowLoop].extent
	}
	return Parallel(g.count(), grainElements/elements, body)
}

// locate describes the tile with the given number, unless the call has been interrupted.
func (g *grid) locate(number int64, tile *Tile) {
	g.scope.Check()
	tile.Rows = 1
	spans := tile.Spans[:len(g.data)]
	for array, data := range g.data {
		spans[array] = Span{Data: data, Col: g.inner().strides[array]}
	}
	for i := len(g.loops) - 1; i >= 0; i-- {
		l := &g.loops[i]
		var start int64
		if l.steps > 1 {
			start, number = number%l.steps*l.extent, number/l.steps
			for array := range spans {
				spans[array].Data = unsafe.Add(spans[array].Data, start*l.strides[array])
			}
		}
		switch extent := min(l.extent, l.size-start); i {
		case len(g.loops) - 1:
			tile.Cols = extent
		case g.rowLoop:
			tile.Rows = extent
			for array := range spans {
				spans[array].Row = l.strides[array]
			}
		}
	}
}

func abs(n int64) int64 { return max(n, -n) }
