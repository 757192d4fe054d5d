// The binary format in which the benchmarks and the Kaldi drivers exchange automata: an int32 arc
// count, followed by that many ArcRecords.
#pragma once

#include <algorithm>
#include <cstdint>
#include <fstream>

#include "fst/vector-fst.h"

// As in k2, an arc with label -1 enters the final state, and its score is the final score of src.
struct ArcRecord {
  int32_t src;
  int32_t dst;
  int32_t label;
  int32_t word;
  float score;
};

// Reads `count` binary values into `values`, and returns whether all of them were read.
template <class Value>
bool ReadValues(std::istream &stream, Value *values, size_t count = 1) {
  return bool(stream.read(reinterpret_cast<char *>(values), count * sizeof(Value)));
}

// Reads one automaton, whose start state is 0. `convert_arc` maps an ArcRecord to an FstArc.
template <class FstArc, class ArcConverter>
fst::VectorFst<FstArc> ReadFst(std::istream &stream, ArcConverter convert_arc) {
  fst::VectorFst<FstArc> graph;
  int32_t arc_count = 0;
  ReadValues(stream, &arc_count);
  ArcRecord arc;
  for (int32_t index = 0; index < arc_count && ReadValues(stream, &arc); index++) {
    const bool is_final_arc = arc.label < 0;
    const int32_t max_state = is_final_arc ? arc.src : std::max(arc.src, arc.dst);
    while (graph.NumStates() <= max_state) graph.AddState();
    if (is_final_arc) {
      graph.SetFinal(arc.src, Plus(graph.Final(arc.src), convert_arc(arc).weight));
    } else {
      graph.AddArc(arc.src, convert_arc(arc));
    }
  }
  graph.SetStart(0);
  return graph;
}
