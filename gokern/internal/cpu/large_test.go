//go:build linux

package cpu_test

import (
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/tensor"
)

// The memory is reserved but never touched: only the addresses of the tiles are checked.
func TestTilesBeyond32Bits(t *testing.T) {
	const n = 1<<31 + 1
	memory, err := unix.Mmap(-1, 0, 2*n, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	if err != nil {
		t.Skipf("cannot reserve the addresses: %v", err)
	}
	defer func() { _ = unix.Munmap(memory) }()
	out := cpu.Array{Data: unsafe.Pointer(&memory[0]), Layout: tensor.Dense(tensor.Float16, tensor.Shape{n}, nil)}
	var elements, last atomic.Int64
	err = cpu.EachTile(out, nil, func(tile cpu.Tile) {
		elements.Add(tile.Rows * tile.Cols)
		if tile.Spans[0].At(tile.Rows-1, tile.Cols-1) == unsafe.Pointer(&memory[2*n-2]) {
			last.Add(1)
		}
	})
	if err != nil || elements.Load() != n || last.Load() != 1 {
		t.Fatalf("%d elements, the last one %d times, error %v", elements.Load(), last.Load(), err)
	}
}
