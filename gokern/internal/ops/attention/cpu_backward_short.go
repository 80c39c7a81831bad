package attention

import (
	"sync"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
)

// Where a block's scores for all its keys fit a few megabytes, one round and five products do. A goroutine takes the blocks of a KV
// head, and keeps its dk and dv. If there are few of those, their blocks are split, and the sums added in a fixed order.
const (
	shortKeys      = 4096
	shortSums      = 1 << 20 // the elements of dk and dv
	enoughKeyHeads = 32
)

func (p *backwardPass) isShort(keys int64) bool {
	return keys <= shortKeys && max(keys, blockRows)*(p.dim()+p.valueDim()) <= shortSums
}

// keyHead returns a block of one of all the sequences' KV heads, which has no rows yet, and the keys of its dk and dv.
func (p *backwardPass) keyHead(number int64) (b block, keys int64) {
	b = block{pass: &p.pass, kvHead: number % p.kvHeads()}
	if p.ragged != nil {
		b.sequence = p.listed[number/p.kvHeads()]
		return b, b.validKeys
	}
	b.sequence = p.sequenceOf(number * p.blocksPerHead(p.queries()))
	return b, p.keys()
}

func runShortBackward[T vec.Float](p *backwardPass, workers *sync.Pool, queries, keys int64) error {
	heads, width, scope := p.batch()*p.kvHeads(), p.dim()+p.valueDim(), p.memory.Scope
	if p.ragged != nil {
		heads *= p.sequences
	}
	if heads == 0 {
		return nil
	}
	splits := max(min(enoughKeyHeads/heads, p.blocksPerHead(queries)), 1)
	grain := grainProducts / (3 * (queries*p.group()/splits + 16) * (keys + 32) * width)
	var parts []T
	if splits > 1 {
		parts = cpu.Make[T](scope, heads*splits*keys*width)
	}
	err := cpu.Each(scope, workers, heads*splits, grain, func(w *backwardWorker[T], number int64) {
		b, own := p.keyHead(number / splits)
		if sums := w.takeBlocks(p, &b, own, number%splits, splits); splits == 1 {
			w.storeKeys(p, &b, sums, 0, own)
		} else {
			copy(parts[number*keys*width:], sums)
		}
	})
	if err != nil || splits == 1 {
		return err
	}
	return cpu.Each(scope, workers, heads, grain, func(w *backwardWorker[T], number int64) {
		b, own := p.keyHead(number)
		w.storeKeys(p, &b, w.sums.Sum(own*width, splits, 8, func(acc []T, first, end int64) {
			for split := first; split < end; split++ {
				vec.Add(acc, acc, parts[(number*splits+split)*keys*width:])
			}
		}), 0, own)
	})
}

// takeBlocks writes dq for one of so many splits of a KV head's blocks, and returns their part of dk and dv.
func (w *backwardWorker[T]) takeBlocks(p *backwardPass, b *block, keys, split, splits int64) []T {
	blocks := ops.CeilDiv(p.blocksPerHead(b.queryCount)-split, splits)
	return w.sums.Sum(keys*(p.dim()+p.valueDim()), blocks, 8, func(acc []T, first, end int64) {
		for i := first; i < end; i++ {
			p.memory.Scope.Check()
			b.first = (split + i*splits) * blockRows
			b.count = min(blockRows, b.queryCount*p.group()-b.first)
			for row := int64(0); row < b.count && present(p.of.sinkTerms); row++ {
				w.settle(p, b, row, noMax, 0, 0) // which holds if it sees no key
			}
			lo, _ := b.visible(0)
			if _, hi := b.visible(b.count - 1); lo < hi {
				ds := w.addToKeys(p, b, acc[lo*p.dim():], acc[keys*p.dim()+lo*p.valueDim():], lo, hi)
				w.storeRows(p, b, w.times(p, ds, w.rowsOf(b, &p.k, lo, hi-lo).Transposed()))
			} else {
				w.storeRows(p, b, w.rows.Zeros(b.count*p.dim()))
			}
		}
	})
}
