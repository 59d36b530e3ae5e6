// C++11 wrappers over rowfeed.h: handles that are shared and free themselves, and exceptions for
// statuses. The contracts are those of the C functions, and stand in rowfeed.h.
#ifndef ROWFEED_HPP
#define ROWFEED_HPP

#include "rowfeed/cluster.hpp"
#include "rowfeed/comm.hpp"
#include "rowfeed/core.hpp"
#include "rowfeed/duplicates.hpp"
#include "rowfeed/fetch.hpp"
#include "rowfeed/graph.hpp"
#include "rowfeed/index.hpp"
#include "rowfeed/index_builder.hpp"
#include "rowfeed/loader.hpp"
#include "rowfeed/partitioned.hpp"
#include "rowfeed/process.hpp"
#include "rowfeed/rows.hpp"
#include "rowfeed/sampler.hpp"
#include "rowfeed/strings.hpp"
#include "rowfeed/table.hpp"
#include "rowfeed/writer.hpp"

#endif  // ROWFEED_HPP
