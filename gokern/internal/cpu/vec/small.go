package vec

import "unsafe"

const (
	// SmallStripBytes are the columns that [SmallProducts] computes at once.
	SmallStripBytes = 64
	// SmallDepth is the most terms that it takes.
	SmallDepth = chainTerms
)

// Batch is where some matrices lie. The strides are in bytes.
type Batch struct {
	Data           unsafe.Pointer
	Next, Row, Col int64
}

// smallStrip is a strip of columns in each product of a batch, for the assembly.
type smallStrip struct {
	c, a, b            Batch
	count, rows, depth int64
	mask               *int32 // of the strip's words that b has
}

var smallMasks = [2 * SmallStripBytes / 4]int32{-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1}

// SmallProducts sets each c, which is rows by cols, to the product of an a and a b, without packing either. The columns of b and
// c are contiguous. Unless those are whole strips, c must be dense, and is overwritten for up to a strip past its end.
func SmallProducts[T Float](c, a, b Batch, count, rows, cols, depth int64) {
	size := int64(unsafe.Sizeof(T(0)))
	routine := simd.small[TypeOf[T]()]
	if routine == nil {
		portableSmallProducts[T](c, a, b, count, rows, cols, depth)
		return
	}
	// The last strip goes first, since it spills into the start of the next row.
	const manyStrips = 8
	strip, at := smallStrip{c: c, a: a, b: b, count: count, rows: rows, depth: depth}, (cols*size-1)/SmallStripBytes*SmallStripBytes
	for long := at >= manyStrips*SmallStripBytes; at >= 0; at -= SmallStripBytes {
		strip.c.Data, strip.b.Data = unsafe.Add(c.Data, at), unsafe.Add(b.Data, at)
		strip.mask = &smallMasks[max(SmallStripBytes-(cols*size-at), 0)/4]
		if routine(strip); long {
			break
		}
	}
	// Long rows are written in order, four at a time, with their other strips as the batch.
	strip.c.Next, strip.a.Next, strip.b.Next, strip.count, strip.mask = SmallStripBytes, 0, SmallStripBytes, at/SmallStripBytes, &smallMasks[0]
	for i := int64(0); i < count && at > 0; i++ {
		for row := int64(0); row < rows; row += 4 {
			strip.c.Data, strip.a.Data = unsafe.Add(c.Data, i*c.Next+row*c.Row), unsafe.Add(a.Data, i*a.Next+row*a.Row)
			strip.b.Data, strip.rows = unsafe.Add(b.Data, i*b.Next), min(rows-row, 4)
			routine(strip)
		}
	}
}

func portableSmallProducts[T Float](c, a, b Batch, count, rows, cols, depth int64) {
	for i := range count {
		for row := range rows {
			sums := View[T](unsafe.Add(c.Data, i*c.Next+row*c.Row), int(cols))
			clear(sums)
			for k := range depth {
				factor := *(*T)(unsafe.Add(a.Data, i*a.Next+row*a.Row+k*a.Col))
				for col, x := range View[T](unsafe.Add(b.Data, i*b.Next+k*b.Row), len(sums)) {
					sums[col] += factor * x
				}
			}
		}
	}
}
