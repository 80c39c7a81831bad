package ops

import (
	"math"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/tensor"
)

// TileOrder is the struct of kernels/common/tile_order.cuh.
type TileOrder struct{ Matrices, Rows, Columns, Band int64 }

// NewTileOrder returns the order of the tiles of a batch of matrices, in bands of at most so many rows of tiles.
func NewTileOrder(shape tensor.Shape, tileRows, tileColumns, band int64) TileOrder {
	batch := len(shape) - 2
	rows := CeilDiv(shape[batch], tileRows)
	return TileOrder{shape[:batch].Count(), rows, CeilDiv(shape[batch+1], tileColumns), min(band, rows)}
}

// Count returns the number of tiles.
func (o TileOrder) Count() int64 { return o.Matrices * o.Rows * o.Columns }

// TileOrder appends a TileOrder.
func (p *Params) TileOrder(o TileOrder) *Params {
	return p.Int(o.Count(), o.Rows, o.Columns, o.Band).Divisor(o.Rows * o.Columns).Divisor(o.Band * o.Columns)
}

// Slowest is, for ranking tilings, a maximum in which a near tie costs more than either.
func Slowest(times ...float64) (total float64) {
	for _, time := range times {
		total += time * time * time * time
	}
	return math.Sqrt(math.Sqrt(total))
}

// reached is how many of 132 multiprocessors clusters of each size can use, since one lies within a group of them.
var reached = [MaxCluster + 1]int64{1: 132, 2: 132, 3: 117, 4: 120, 5: 110, 6: 102, 7: 105, 8: 120}

// Clusters returns how many of a size run at once, with a block to a multiprocessor.
func Clusters(gpu *driver.Properties, size int64) int64 {
	return max(gpu.SMs*reached[size]/132/size, 1)
}

// MeetingBytes returns the room that a SplitSums needs, for warpgroups that each hold 64 rows by so many columns.
func MeetingBytes(warpgroups, columns, blocks int64) int64 {
	return warpgroups * 64 * RoundUp(columns, 8*blocks) * 4
}
