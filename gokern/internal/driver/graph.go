package driver

// #include "calls.h"
import "C"

// Graph is an executable CUDA graph.
type Graph uintptr

// Record returns the graph of what work queues on an idle stream, with an edge of its own kind for each dependent launch.
// It belongs inside [Context.Do].
func (s Stream) Record(work func() error) (graph Graph, err error) {
	if err := check("beginning a graph capture", C.gk_capture_begin(C.uintptr_t(s))); err != nil {
		return 0, err
	}
	var made C.uintptr_t
	var wanted C.int
	defer func() { // the capture must end even after a panic
		if status := C.gk_capture_end(&made, C.uintptr_t(s), wanted); err == nil {
			graph, err = Graph(made), check("making a graph", status)
		}
	}()
	if err = work(); err == nil {
		wanted = 1
	}
	return 0, err
}

// Launch queues the graph.
func (g Graph) Launch(s Stream) error {
	return check("launching a graph", C.gk_graph_launch(C.uintptr_t(g), C.uintptr_t(s)))
}

// Destroy releases the graph, once any launch of it has ended. It does not wait.
func (g Graph) Destroy() error {
	return check("destroying a graph", C.gk_graph_destroy(C.uintptr_t(g)))
}
