package cpu

import "gokern/gokern/internal/tensor"

// The limits of a tile of [Bands]. Results depend on them, because they decide the order of summation.
const (
	BandTileElements = 8192
	BandRows         = 1024
	sideBySide       = 256 // the rows of a transposed tile, unless they are so short that more fit
	scatteredRows    = 128 // of a tile whose rows have those of other bands between them, which should find them in the cache
)

const bandArrays = 3

// Bands cuts the rows that lie along an axis into bands of neighbouring rows, and each band into tiles along the axis.
// It is for operations that visit a row in their own order. The cuts depend on the layouts alone.
type Bands struct {
	Count, Tiles  int64 // the bands, and the tiles in each
	Height, Width int64 // of a whole tile
	Transposed    bool  // in some array a row's elements lie further apart than the rows do

	grid  *grid
	types []tensor.DType
}

// NewBands cuts up to three arrays that broadcast to the shape of the first. One with nil Data only keeps its place in the list.
func NewBands(axis int, arrays ...Array) *Bands {
	g := newRowGrid(arrays, axis)
	b := &Bands{grid: g, Transposed: g.transposedLoop() >= 0}
	for _, a := range arrays {
		b.types = append(b.types, a.Type)
	}
	rows, cols := &g.loops[g.rowLoop], g.inner()
	if b.Transposed {
		cols.cut(BandTileElements / min(rows.size, sideBySide))
	}
	height := int64(BandRows)
	if !b.Transposed && g.rowLoop < len(g.loops)-2 {
		height = scatteredRows
	}
	rows.cut(min(BandTileElements/cols.extent, height))
	b.Count, b.Tiles, b.Height, b.Width = g.count()/cols.steps, cols.steps, rows.extent, cols.extent
	return b
}

// Scope returns that of the arrays.
func (b *Bands) Scope() *Scope { return b.grid.scope }

// Tile returns each array's part of a tile.
func (b *Bands) Tile(band, number int64) (parts [bandArrays]Matrix) {
	var tile Tile
	b.grid.locate(band*b.Tiles+number, &tile)
	for i, t := range b.types {
		m, span := &parts[i], &tile.Spans[i] // field by field, since copying what was just written stalls
		m.Data, m.Row, m.Col, m.Type, m.Rows, m.Cols = span.Data, span.Row, span.Col, t, tile.Rows, tile.Cols
	}
	return parts
}

// Grain returns how many tasks of the given number of tiles are worth a goroutine.
func (b *Bands) Grain(tiles int64) int64 { return rowGrain / (b.Height * b.Width * tiles) }
